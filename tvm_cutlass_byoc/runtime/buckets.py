"""Rounds sizes up to a few values, since each shape that a model meets needs a CUDA graph."""


def batch_bucket(size: int) -> int:
    return 1 << (size - 1).bit_length()


def length_bucket(size: int) -> int:
    """A multiple of 8, and of an eighth of the power of two below it."""
    step = max(batch_bucket(size) // 16, 8)
    return -(-size // step) * step

"""How large a model file may be. Each limit is far above real models."""

from ...errors import CutlassError

ONNX_FILE_BYTES = 2**31 - 1  # Protobuf's own limit; larger models use external data.
RELAY_JSON_BYTES = 2**32  # Once unzipped. Bound weights are inside, in base64.
WEIGHT_BYTES = 2**36
GZIP_EXPANSION = 200
GZIP_ANY_EXPANSION_BYTES = 2**28  # Up to this size, a file may expand by more.
RELAY_JSON_OBJECTS = 5_000_000
NODES = 500_000
NESTING = 32
RANK = 16
DIMENSION = 2**31 - 1
DYNAMIC_DIMENSIONS = 256


def check(what: str, found: int, limit: int) -> None:
    if found > limit:
        raise CutlassError(
            f"{what} is {found:,}, over the limit of {limit:,}. "
            "Check that the file is the model that you meant, or split the model."
        )

"""Ways in for a model that stays a PyTorch object: `optimize`, and a backend of torch.compile."""

from typing import TYPE_CHECKING, Any, TypeVar

from ..frontend import _require_extra

if TYPE_CHECKING:
    from .stats import CallStats

M = TypeVar("M")


def optimize(
    model: M,
    *,
    batch: int | tuple[int, int] | None = None,
    seq: int | tuple[int, int] | None = None,
    dtype: str | None = None,
    **options: Any,
) -> M:
    """A copy, on the GPU, of a `SentenceTransformer`, a `CrossEncoder` or a transformers model.

    A lone size for `batch` or `seq` is the largest. `dtype` is what it computes in: by default
    bfloat16 for a model of that type, and else as for `from_huggingface`.
    `options` are those of `compile_model`.
    """
    _require_extra("huggingface", "torch", "transformers")
    from .optimizing import optimized_copy

    return optimized_copy(model, batch, seq, dtype, options)


def call_stats(model: Any) -> "CallStats":
    """How many calls ran compiled, and why the rest did not.

    `model` is a module or a function from `optimize` or `torch.compile`.
    """
    from .stats import stats_of

    return stats_of(model)

"""Run a trace's ATen ops on the builder's values."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ..tracing.dimensions import SameSize, is_static
from ..tracing.elementwise import overflowing_cast
from ..tracing.source import MALFORMED
from ..tracing.values import Constant, Value
from . import arguments
from .calls import dtype_name
from .exporting import Stored, Trace, Unsupported
from .ops import converter_of
from .sites import Site


def translate(trace: Trace, inputs: Mapping[str, Any]) -> tuple[list[Value], list[Value]]:
    """The outputs, and the weights. Other stored tensors, such as masks, become constants."""
    if unsupported := {_name(node) for node in trace.calls if not converter_of(node.target)}:
        raise Unsupported(
            f"The model uses unsupported PyTorch ops: {', '.join(sorted(unsupported))}."
        )
    values: dict[torch.fx.Node, Any] = dict(zip(trace.inputs, inputs.values(), strict=True))
    samples = {
        dim: sampled
        for node, value in values.items()
        for dim, size in zip(_sizes_of(value), _sizes_of(node.meta["val"]), strict=True)
        if not is_static(dim) and (sampled := _sampled(size)) is not None
    }
    for node in (*trace.stored, *trace.calls):
        try:
            values[node] = (
                constant_of(trace.stored[node]) if node in trace.stored else _convert(node, values)
            )
            _check(values[node], node.meta["val"], samples)
        except (*MALFORMED, SameSize) as error:
            cause = (
                "it needs two dynamic sizes to be equal" if isinstance(error, SameSize) else error
            )
            raise Unsupported(
                f"Cannot import {_name(node)}{_place(node)}: {cause}.", node
            ) from error
    return [values[node] for node in trace.outputs], [values[node] for node in trace.stored]


def _convert(node: torch.fx.Node, values: Mapping[torch.fx.Node, Any]) -> Any:
    args, keywords = torch.fx.map_arg((node.args, node.kwargs), values.__getitem__)
    site, convert = Site(node, values), converter_of(node.target)
    assert convert
    result = arguments.call(convert, site, args, keywords)
    is_tensor = isinstance(node.meta["val"], torch.Tensor)
    return overflowing_cast(result, site.dtype) if is_tensor else result


def _check(value: Any, traced: Any, samples: Mapping[Any, int | None]) -> None:
    """The builder infers shapes itself. PyTorch's catch a converter that misreads its arguments."""
    if isinstance(traced, torch.Tensor):
        found = [dim if is_static(dim) else dim.xreplace(samples) for dim in value.shape]
        wanted = list(map(_sampled, traced.shape))
        if any(size not in (None, dim) for dim, size in zip(found, wanted, strict=True)):
            raise ValueError(f"it gives the shape {found} where PyTorch gives {wanted}")


def _sizes_of(value: Any) -> Any:
    """An input is a tensor, or one size."""
    return getattr(value, "shape", (value,))


def _sampled(size: Any) -> int | None:
    """None for a size that export could not work out."""
    return size if isinstance(size, int) else size.node.hint


def constant_of(stored: Stored) -> Constant:
    tensor, name = stored.tensor, stored.name if stored.is_weight else None
    dtype = dtype_name(tensor.dtype)
    # NumPy knows bfloat16 and fp8 by name, but PyTorch hands over only their bytes.
    data = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
    array = data.view(np.dtype(dtype)).reshape(tensor.shape)
    return Constant(array, dtype, name, keeps_type=name is not None)


def _name(node: torch.fx.Node) -> str:
    return getattr(node.target, "__name__", node.name)


def _place(node: torch.fx.Node) -> str:
    """The submodule that holds `node`, without the wrapper's part of its path."""
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    inner = paths[-1].partition(".")[2] if paths else ""
    return f" in {inner}" if inner else ""

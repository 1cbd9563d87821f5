"""Models in, Relax out.

Every frontend returns `(mod, params)`. `mod["main"]` takes the inputs and then the weights, and
`params` maps each weight's name to a NumPy array. A frontend loads when it is first called, so
this package imports without any extra installed.
"""

from __future__ import annotations

import importlib.util
from typing import TYPE_CHECKING, Any

from ..errors import CutlassError

if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence

    import numpy as np
    from tvm import IRModule

    from .tracing.files import PathLike
    from .tracing.inputs import Shapes
    from .tracing.source import SourceModel

__all__ = ["from_huggingface", "from_onnx", "from_relay", "from_torch"]


def from_huggingface(
    model: Any, *args: Any, **kwargs: Any
) -> tuple[IRModule, dict[str, np.ndarray]]:
    """Import a HuggingFace model, given by hub name, folder or module."""
    _require_extra("huggingface", "torch", "transformers")
    frontend = importlib.import_module(f"{__name__}.huggingface")
    return frontend.from_huggingface(model, *args, **kwargs)


def from_torch(
    module: Any,
    example_inputs: Any,
    shapes: Shapes | None = None,
    dtype: str | None = None,
    *,
    outputs: Sequence[str] | None = None,
) -> tuple[IRModule, dict[str, np.ndarray]]:
    """Import a `torch.nn.Module`, as it runs in eval mode.

    `example_inputs` is a tuple of arguments, or a dict of keywords. Its tensors become the inputs,
    named as `forward` names them, and anything else is fixed. `shapes` and `dtype` are as for
    `from_onnx`, with the examples' sizes where `shapes` is silent. `outputs` names those to keep.
    """
    _require_extra("huggingface", "torch")
    frontend = importlib.import_module(f"{__name__}.torch")
    return frontend.from_torch(module, example_inputs, shapes, dtype, outputs)


def from_onnx(
    path: PathLike, shapes: Shapes | None = None, dtype: str | None = None
) -> tuple[IRModule, dict[str, np.ndarray]]:
    """Import an ONNX file, with any external data beside it, or a repository on the hub.

    `shapes` maps an input's name to its dimensions: each a size, a `(low, high)` range, or None
    for what the file says. `dtype`, "float16" or "bfloat16", converts an fp32 model.
    """
    _require_extra("onnx", "onnx")
    from .onnx import hub, ops, reader, sampling

    path = hub.local_path(path)
    mod, params = _imported(reader.read_model(path), ops.CONVERTERS, shapes, dtype)
    return sampling.with_sample(mod, params, path, is_converted=dtype is not None), params


def from_relay(
    json: PathLike,
    params: PathLike | Mapping[str, np.ndarray] | None = None,
    shapes: Shapes | None = None,
    dtype: str | None = None,
) -> tuple[IRModule, dict[str, np.ndarray]]:
    """Import the files that `tvm.ir.save_json(mod)` and `relay.save_param_dict(params)` wrote.

    The parameters of `main` that `params` does not supply are the inputs. `shapes` and `dtype`
    are as for `from_onnx`.
    """
    from .relay import ops, reader

    return _imported(reader.read_model(json, params, shapes), ops.CONVERTERS, shapes, dtype)


def _imported(
    model: SourceModel, converters: Any, shapes: Shapes | None, dtype: str | None
) -> tuple[IRModule, dict[str, np.ndarray]]:
    from .constants import recorded
    from .tracing.limits import RANK
    from .tracing.source import import_model

    constants = {
        name: x.array
        for name, x in model.body.constants.items()
        # Sizes and axes differ between two exports of one model, and are no part of its state.
        if not x.name and not (x.dtype == "int64" and x.array.ndim < 2 and x.array.size <= RANK)
    }
    return recorded(*import_model(model, converters, shapes, dtype), constants)


def _require_extra(extra: str, *packages: str) -> None:
    missing = [package for package in packages if importlib.util.find_spec(package) is None]
    if missing:
        raise CutlassError(
            f"This needs {' and '.join(missing)}. "
            f"Install the {extra} extra: pip install 'tvm-cutlass-byoc[{extra}]'"
        )

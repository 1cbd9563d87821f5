"""How a module is called: which arguments are the model's inputs, their names and their sizes."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from ...errors import CutlassError
from ..tracing import inputs as declarations
from ..tracing.dimensions import SizeSymbol
from ..tracing.values import DTYPES, Tensor


@dataclass(frozen=True)
class ModuleCall:
    module: torch.nn.Module
    inputs: Mapping[str, Tensor]
    examples: Sequence[torch.Tensor]  # One for each input, of any size.
    # The arguments and keywords of `forward`, from a tensor for each input.
    arrange: Callable[[Sequence[torch.Tensor]], tuple[tuple[Any, ...], dict[str, Any]]]

    @property
    def symbols(self) -> list[SizeSymbol]:
        return list(self.sample_sizes())

    def sample_sizes(self) -> dict[SizeSymbol, int]:
        """The sizes to trace at: the examples', where export would not take those for facts."""
        sizes: dict[SizeSymbol, int] = {}
        for tensor, example in zip(self.inputs.values(), self.examples, strict=True):
            for dim, size in zip(tensor.shape, example.shape, strict=True):
                if isinstance(dim, SizeSymbol) and dim.bounds and dim not in sizes:
                    sizes[dim] = dim.nearest(size if size > 1 else 2 + len(sizes))
        return sizes

    def samples(self, sizes: Mapping[SizeSymbol, int] | None = None) -> tuple[torch.Tensor, ...]:
        """The examples, cut or repeated to `sizes` and otherwise to the sample sizes."""
        chosen: dict[Any, Any] = self.sample_sizes()
        chosen |= {dim: dim.nearest(size) for dim, size in (sizes or {}).items()}
        return tuple(
            _resized(example, [chosen.get(dim) or dim for dim in tensor.shape])
            for tensor, example in zip(self.inputs.values(), self.examples, strict=True)
        )

    def with_static_sizes(self) -> ModuleCall:
        return replace(self, inputs=declarations.tie(self.inputs, self.sample_sizes()))

    def run(self, tensors: Sequence[torch.Tensor]) -> dict[str, torch.Tensor]:
        """The module's tensor outputs, by name."""
        args, keywords = self.arrange(tensors)
        return named_outputs(self.module(*args, **keywords))


def named_outputs(result: Any) -> dict[str, torch.Tensor]:
    fields = _fields(result)
    if fields is None or all(isinstance(key, int) for key in fields):
        return dict(_named("output", result if fields is not None else [result]))
    # A tensor keeps its own key, where a nested one would get the same name.
    own = {str(key) for key, field in fields.items() if isinstance(field, torch.Tensor)}
    outputs: dict[str, torch.Tensor] = {}
    for key, field in fields.items():
        for name, tensor in _named(str(key), field):
            is_taken = name in outputs or (name in own and tensor is not field)
            outputs[declarations.unique(name, {*outputs, *own}) if is_taken else name] = tensor
    return outputs


def choose_outputs(module: torch.nn.Module, names: Sequence[str]) -> list[str]:
    """Makes the module return only these. The name of a tuple or a dict stands for all of it."""
    names = [names] if isinstance(names, str) else list(names)

    def keep(_: torch.nn.Module, __: Any, result: Any) -> dict[str, torch.Tensor]:
        outputs = named_outputs(result)
        kept: dict[str, torch.Tensor] = {}
        for name in names:
            parts = [name] if name in outputs else [k for k in outputs if k.startswith(f"{name}_")]
            if not parts:
                raise CutlassError(
                    f"The model has no output {name!r}. Choose among {', '.join(outputs)}."
                )
            kept |= {part: outputs[part] for part in parts}
        return kept

    module.register_forward_hook(keep)
    return names


def describe_call(
    module: torch.nn.Module, example_inputs: Any, shapes: declarations.Shapes | None
) -> ModuleCall:
    if isinstance(example_inputs, Mapping):
        args, keywords = (), dict(example_inputs)
    else:
        is_many = isinstance(example_inputs, tuple | list)
        args, keywords = tuple(example_inputs) if is_many else (example_inputs,), {}
    leaves, structure = pytree.tree_flatten((args, keywords))
    examples = [leaf.detach().cpu() for leaf in leaves if isinstance(leaf, torch.Tensor)]
    names = _input_names(module, args, keywords)
    if not examples or len(names) != len(examples):
        raise CutlassError(
            "example_inputs must hold the model's inputs as torch tensors. "
            "Pass a tuple of arguments, or a dict of keywords."
        )

    def arrange(tensors: Sequence[torch.Tensor]) -> Any:
        rest = iter(tensors)
        filled = [next(rest) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
        return pytree.tree_unflatten(filled, structure)

    return ModuleCall(
        module, _declare(dict(zip(names, examples, strict=True)), shapes), examples, arrange
    )


def parameter_names(module: torch.nn.Module) -> list[str]:
    """The parameters of its class's `forward` after `self`, whatever stands in for that."""
    return list(inspect.signature(type(module).forward).parameters)[1:]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """Real numbers come as float32."""
    return (tensor.float() if tensor.is_floating_point() else tensor).numpy(force=True)


def _input_names(module: torch.nn.Module, args: tuple, keywords: dict[str, Any]) -> list[str]:
    signature = inspect.signature(module.forward)
    try:
        signature.bind(*args, **keywords)
    except TypeError as error:
        raise CutlassError(
            f"example_inputs do not suit {type(module).__name__}.forward: {error}. "
            "Pass a tuple of its arguments, or a dict of its keywords."
        ) from error
    names: list[str] = []
    for argument in (signature.bind_partial(*args).arguments | keywords).items():
        names += [declarations.unique(name, names) for name, _ in _named(*argument)]
    return names


def _declare(
    examples: Mapping[str, torch.Tensor], shapes: declarations.Shapes | None
) -> dict[str, Tensor]:
    """Inputs share a dimension where they agree in its axis, its range and its example's size."""
    given = declarations.checked(shapes, list(examples))
    shared: dict[Any, str] = {}
    specs = []
    for name, example in examples.items():
        if dtype_name(example.dtype) not in DTYPES:
            raise CutlassError(f"The input {name!r} is {example.dtype}. Pass real numbers.")
        dims: list[Any] = list(example.shape)
        for axis, size in enumerate(given.get(name, [])[: example.ndim]):
            key, label = (axis, size, dims[axis]), f"{name}_dim{axis}"
            dims[axis] = (
                shared.setdefault(key, label) if isinstance(size, tuple) else size or key[2]
            )
        specs.append(declarations.InputSpec(name, dtype_name(example.dtype), dims))
    return declarations.declare(specs, shapes)


def _fields(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, tuple | list):
        return dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def _named(name: str, value: Any) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield name, value
    for key, field in (_fields(value) or {}).items():
        yield from _named(f"{name}_{key}", field)


def _resized(example: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """Always a copy: export takes one tensor that is passed twice for one input."""
    if not example.numel():
        return example.new_ones(shape)
    for axis, size in enumerate(shape):
        if size != example.shape[axis]:
            example = example.index_select(axis, torch.arange(size) % example.shape[axis])
    return example.clone(memory_format=torch.contiguous_format)

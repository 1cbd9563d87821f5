"""Stands in for the `forward` of a transformers model, and hands back what it cannot run."""

import inspect
import operator
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch.utils import _pytree as pytree

from ..errors import CutlassError
from ..frontend.huggingface import AUTO, import_module, load_model, usual_batch
from ..frontend.huggingface.inputs import Extent, max_length
from ..frontend.torch.calls import parameter_names
from ..runtime.arguments import check_shapes
from .builds import cached_model, gpu_of
from .watching import WeightWatch

_USUAL_LONGEST, _USUAL_IMAGES = 512, 32
# These only choose what else is returned, or in what form.
_SWITCHES = ("use_cache", "output_attentions", "output_hidden_states")


class Declined(Exception):
    """Why PyTorch must run a call."""


class CompiledForward:
    def __init__(
        self,
        module: Any,
        batch: Extent | None,
        seq: Extent | None,
        dtype: str | None,
        options: Mapping[str, Any],
    ) -> None:
        self._module, self._sizes, self._dtype, self._options = module, (batch, seq), dtype, options
        # Pipelines and sentence-transformers choose their arguments by it.
        self.__signature__ = inspect.signature(type(module).forward.__get__(module))
        self._told: set[str] = set()
        self._build: _Build | None = _Build(module, batch, seq, dtype, options)

    def __getstate__(self) -> dict[str, Any]:
        """A copy builds again at its first call, from the cache."""
        return vars(self) | {"_build": None, "__signature__": None}

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        try:
            return self._run(args, keywords)
        except Declined as declined:
            if (reason := str(declined)) not in self._told:
                self._told.add(reason)
                kind = type(self._module).__name__
                warnings.warn(f"PyTorch runs this call of {kind}, as {reason}.", stacklevel=4)
        return type(self._module).forward(self._module, *args, **keywords)

    def _run(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        module = self._module
        if module.training:
            raise Declined("the model is in training mode")
        if torch.is_grad_enabled() and any(each.requires_grad for each in module.parameters()):
            raise Declined("its weights need gradients")
        if self._build is not None:
            # The weights are looked at while the GPU works.
            try:
                outputs = self._build.run(args, keywords)
            except CutlassError:
                if not self._build.is_stale():
                    raise
            else:
                if not self._build.is_stale():
                    return outputs
        self._build = None
        self._build = _Build(module, *self._sizes, self._dtype, self._options)
        return self._build.run(args, keywords)


class _Build:
    """The module as it was at one time, compiled."""

    def __init__(
        self,
        module: Any,
        batch: Extent | None,
        seq: Extent | None,
        dtype: str | None,
        options: Mapping[str, Any],
    ) -> None:
        self._module, self._dtype, self._device = module, module.dtype, module.device
        self._parameters = parameter_names(module)
        dtype = dtype or ("bfloat16" if module.dtype == torch.bfloat16 else AUTO)
        copy = load_model(_without_stand_in(module), "float32")
        mod, params = import_module(copy, *_ranges(copy, batch, seq), dtype)
        self._model = cached_model(mod, params, gpu_of(module.device), options)
        manifest = self._model.manifest
        self._names = [spec.name for spec in manifest.inputs]
        self._most = manifest.largest_shapes()[0][0]
        self._can_split = all(
            spec.shape[:1] == ("batch",) and "batch" not in spec.shape[1:]
            for spec in (*manifest.inputs, *manifest.outputs)
        )
        self._structure = _structure_of(copy, manifest)
        self._tables = [
            table
            for part in module.modules()
            for table in (part._modules, part._parameters, part._buffers)
            if table
        ]
        self._members = self._current_members()
        self._watch = WeightWatch([*module.parameters(), *module.buffers()])

    def is_stale(self) -> bool:
        members = self._current_members()
        is_same = len(members) == len(self._members) and all(
            map(operator.is_, members, self._members)
        )
        return not is_same or self._watch.has_changed()

    def run(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        given = dict(zip(self._parameters, args, strict=False)) | keywords
        returns_dict = given.pop("return_dict", None)
        inputs = self._inputs({name: value for name, value in given.items() if value is not None})
        if self._can_split and len(inputs[0]) > self._most:
            pieces = zip(*(tensor.split(self._most) for tensor in inputs), strict=True)
            results = list(map(torch.cat, zip(*map(self._run_piece, pieces), strict=True)))
        else:
            results = self._run_piece(inputs)
        results = [x.to(self._dtype) if x.is_floating_point() else x for x in results]
        outputs = pytree.tree_unflatten(results, self._structure)
        if returns_dict is None:
            returns_dict = self._module.config.return_dict
        return outputs if returns_dict else outputs.to_tuple()

    def _current_members(self) -> list[Any]:
        return [member for table in self._tables for member in table.values()]

    def _inputs(self, given: dict[str, Any]) -> list[torch.Tensor]:
        if "input_ids" in given:
            if "attention_mask" in self._names and "attention_mask" not in given:
                given["attention_mask"] = torch.ones_like(given["input_ids"])
            if "token_type_ids" in self._names and "token_type_ids" not in given:
                given["token_type_ids"] = torch.zeros_like(given["input_ids"])
        config = self._module.config
        for name in given.keys() - self._names:
            if name in _SWITCHES:
                is_idle = bool(given[name]) == (name != "use_cache" and getattr(config, name))
            else:
                is_idle = name == "token_type_ids" and not self._model.manifest.refuses_token_types
            if not is_idle:
                raise Declined(f"the build does not take {name}")
        if missing := [name for name in self._names if not torch.is_tensor(given.get(name))]:
            raise Declined(f"the build needs {missing[0]}")
        inputs = [given[name] for name in self._names]
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs):
            raise Declined("its inputs need gradients")
        return inputs

    def _run_piece(self, inputs: Any) -> Any:
        try:
            check_shapes(self._model.manifest, [tensor.shape for tensor in inputs])
        except CutlassError:
            ranges = self._model.manifest.dimensions
            raise Declined(f"its shapes are not the build's, whose ranges are {ranges}") from None
        return self._model(*inputs)


def _without_stand_in(module: Any) -> Any:
    """The same submodules and weights, with the class's own `forward`."""
    plain = object.__new__(type(module))
    vars(plain).update({name: value for name, value in vars(module).items() if name != "forward"})
    return plain


def _ranges(module: Any, batch: Any, seq: Any) -> tuple[Any, Any]:
    if isinstance(seq, int | None):
        longest = seq or (
            30 * 16000 if module.main_input_name == "input_values" else _USUAL_LONGEST
        )
        seq = 1, min(longest, max_length(module) or longest)
    if batch is None:
        batch = usual_batch(seq) if module.main_input_name == "input_ids" else _USUAL_IMAGES
        if module.get_output_embeddings() is not None:  # It returns a score for every word.
            batch = max(batch // 16, 1)
    return (1, batch) if isinstance(batch, int) else batch, seq


def _structure_of(module: Any, manifest: Any) -> pytree.TreeSpec:
    """Of what the module returns, from one small call."""
    pairs = zip(manifest.inputs, manifest.smallest_shapes(), strict=True)
    inputs = {
        spec.name: torch.ones(shape, dtype=torch.long if "int" in spec.dtype else module.dtype)
        for spec, shape in pairs
    }
    with torch.no_grad():
        leaves, structure = pytree.tree_flatten(module(**inputs, return_dict=True))
    if len(leaves) != len(manifest.outputs):
        raise CutlassError(
            f"{type(module).__name__} returns more than tensors. Use from_huggingface for it."
        )
    return structure

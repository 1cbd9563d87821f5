"""Stands in for the `forward` of a model or a tower, and hands back what it cannot run."""

import contextlib
import contextvars
import inspect
import warnings
from collections import defaultdict
from collections.abc import Hashable
from typing import Any

import torch

from ..errors import Overflow
from ..frontend.huggingface.live_calls import LiveCall
from .calls import CallBuild, Settings
from .changes import State
from .stats import Declined, Tally, stats_for

_MOST_BUILDS = 8  # For one kind of call.
_PLAIN = (bool, int, float, str, type(None), torch.dtype)
# Whether PyTorch is running a call of the model that holds this module.
_is_nested = contextvars.ContextVar("is_nested", default=False)


class CompiledForward:
    def __init__(self, module: Any, settings: Settings) -> None:
        self._module, self._settings, self._tally = module, settings, Tally(type(module).__name__)
        # Pipelines and sentence-transformers choose their arguments by the signature.
        self.__signature__ = inspect.signature(type(module).forward.__get__(module))
        self._state: Any = None
        self._stats = stats_for(module)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy builds again at its first call, from the cache."""
        return CompiledForward, (self._module, self._settings)

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        if not torch.compiler.is_compiling():
            try:
                result = self._run(args, keywords)
            except Declined as declined:
                self._tally.declined(self._module, str(declined), not _is_nested.get())
            else:
                self._stats.compiled += 1
                return result
        token = _is_nested.set(True)
        try:
            return type(self._module).forward(self._module, *args, **keywords)
        finally:
            _is_nested.reset(token)

    def _run(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """A known build starts at once. If the module has changed, the call then runs anew."""
        with contextlib.suppress(Declined):
            if self._state and (result := self._call(args, keywords, is_sure=False)) is not None:
                return result
        if self._state is None or self._state.has_changed():
            self._builds: dict[Hashable, list[CallBuild]] = defaultdict(list)
            self._failures: dict[Hashable, str] = {}
            self._state = State(self._module, self._settings.ledger, CompiledForward)
        return self._call(args, keywords, is_sure=True)

    def _call(self, args: tuple[Any, ...], keywords: dict[str, Any], is_sure: bool) -> Any:
        names, values = (*range(len(args)), *keywords), (*args, *keywords.values())
        tensors = [each for each in values if isinstance(each, torch.Tensor)]
        kind = names, tuple(map(_kind_of, names, values))
        if reason := self._obstacle(tensors, keywords):
            raise Declined(reason)
        builds = self._builds[kind]
        if (build := next((each for each in builds if each.takes(tensors)), None)) is None:
            if not is_sure:
                return None
            if kind in self._failures or len(builds) >= _MOST_BUILDS:
                raise Declined(self._failures.get(kind, "it has met too many shapes"))
            call = LiveCall(self._module, args, keywords, self._settings.dtype)
            try:
                build = CallBuild(self._module, call, tensors, self._settings, builds)
            except Declined as declined:
                self._failures[kind] = str(declined)
                raise
            builds.insert(0, build)
            self._tally.built(self._module)
        try:
            result = build.run(args, keywords, tensors)
            is_stale = not is_sure and self._state.has_changed()  # The GPU works meanwhile.
            build.wait()
            return None if is_stale else result
        except Overflow:
            if not is_sure and self._state.has_changed():
                return None
            if not build.has_chosen_type:
                raise
        warnings.warn("A value outgrew float16. The model now computes in bfloat16.", stacklevel=1)
        self._settings.dtype, self._builds[kind] = "bfloat16", []
        return self._call(args, keywords, is_sure)

    def _obstacle(self, tensors: list[torch.Tensor], keywords: dict[str, Any]) -> str | None:
        state, seq = self._state, self._settings.limits.seq
        if state.is_training:
            return "the model is in training mode"
        # transformers' own hooks collect hidden states for a call that PyTorch began.
        if state.has_foreign_hooks or (state.has_hooks and _is_nested.get()):
            return "one of its layers has a hook"
        if self._settings.ledger.is_lent:
            return "another library, or a CUDA graph, may write to its weights"
        if torch.is_grad_enabled() and any(x.requires_grad for x in (*state.trained, *tensors)):
            return "it needs gradients"
        if not tensors or torch.is_autocast_enabled(tensors[0].device.type):
            return "it runs under autocast" if tensors else "it takes no tensor"
        if seq and any(x.ndim == 2 and x.shape[1] > seq[1] for x in tensors):
            return f"its length is past the seq of {seq[1]}"
        return "it asks for a key-value cache" if keywords.get("use_cache") else None


def _kind_of(name: Any, value: Any) -> tuple[Any, ...]:
    """Calls share a build if they agree in this, and their sizes are in its ranges."""
    if isinstance(value, torch.Tensor):
        return value.dtype, value.ndim, value.device
    if not all(isinstance(x, _PLAIN) for x in (value if type(value) is tuple else [value])):
        raise Declined(f"its argument {name} is a {type(value).__name__}")
    return type(value), value

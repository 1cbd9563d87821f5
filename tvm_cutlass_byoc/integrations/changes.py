"""Tells whether a module is still what a build saw: its weights, its hooks and its settings."""

import copy
import itertools
import operator
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch.utils import _pytree as pytree  # Tensors nest in any container that it knows.

from ..frontend.huggingface.live_calls import HOOKS

# PyTorch's notes on extending it give this way to run a function as if on plain tensors.
unwatched = torch._C.DisableTorchFunctionSubclass

_MEMBERS = ("_modules", "_parameters", "_buffers")  # The public iterators are too slow for a call.
_BOOKKEEPING = vars(torch.nn.Module()).keys() - set(HOOKS)
# The usual reads skip the search for writes and views.
_GETTERS = {getattr(torch.Tensor, x).__get__ for x in ("dtype", "shape", "requires_grad")}
_READS = {"is_floating_point", "linear", "layer_norm", "embedding"}
# These functions hand out the memory itself, which can then be written at any time.
_LENDS = {"numpy", "__array__", "__dlpack__", "__cuda_array_interface__"}
_WRITES = {"data_ptr", "untyped_storage", "storage", "__setitem__", "__set__"}
_WRITES |= {f"__i{op}__" for op in ("add", "sub", "mul", "truediv", "pow", "mod", "or", "and")}
# A function of any other module may write to each of its arguments.
_KNOWN = {None, *(f"torch{x}" for x in ("", "._tensor", ".nn.functional", "._C._nn", ".nn.init"))}


class Ledger:
    """What has happened to the weights of one model."""

    writes, is_lent = 0, False

    def own(self, module: torch.nn.Module) -> None:
        """Gives each new tensor of the module memory that nothing else holds, and watches it."""
        attributes = (value for part in module.modules() for value in vars(part).values())
        held: Any = itertools.chain(module.parameters(), module.buffers(), attributes)
        with unwatched(), torch.inference_mode(False), torch.no_grad():
            for x in filter(torch.is_tensor, held):
                if getattr(x, "address", None) != x.data_ptr() or x.ledger is not self:
                    x.data = x.clone()
                    _watch(x, self)


class Watched(torch.Tensor):
    """A weight, or a view of one, that reports each op that may write to it."""

    ledger: Ledger
    address: int

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        """sentence-transformers reads this seven times a call, so it skips the dispatch below."""
        with unwatched():
            return super().device

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), keywords: Any = None) -> Any:
        with unwatched():
            if function in _GETTERS:
                return function(*args)
            keywords, name = keywords or {}, getattr(function, "__name__", "")
            name = function.__self__.__name__ if name == "__get__" else name
            is_idle = name == "__set__" and args[1] is args[0]  # A `to` has moved nothing.
            result = function(*args, **keywords)
            if is_idle or name in _READS:
                return result
            given = _watched_in((args, keywords))
            if getattr(function, "__module__", None) not in _KNOWN or name in _LENDS:
                written = given
            elif name in _WRITES or name.rstrip("_") + "_" == name or keywords.get("inplace"):
                written = _watched_in(args[:1]) or _watched_in(keywords)
            else:
                written = _watched_in(keywords.get("out"))
            for tensor in written:
                tensor.ledger.writes += 1
                is_replayed = tensor.is_cuda and torch.cuda.is_current_stream_capturing()
                tensor.ledger.is_lent |= name in _LENDS or is_replayed
            ledgers = {each.untyped_storage().data_ptr(): each.ledger for each in given}
            for view in pytree.tree_leaves(result):
                is_plain = type(view) is torch.Tensor and view.layout == torch.strided
                if is_plain and (ledger := ledgers.get(view.untyped_storage().data_ptr())):
                    _watch(view, ledger)
            return result

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return copy.deepcopy(self._plain(), memo)

    def __repr__(self) -> str:
        return repr(self._plain())

    def _plain(self) -> torch.Tensor:
        with unwatched():
            data = self.detach()
            is_parameter = isinstance(self, torch.nn.Parameter)
            return torch.nn.Parameter(data, self.requires_grad) if is_parameter else data


class State:
    """All that a module's `forward` could see, as it is now."""

    def __init__(self, module: torch.nn.Module, ledger: Ledger, stand_in: type) -> None:
        ledger.own(module)
        self._ledger, self._writes, parts = ledger, ledger.writes, list(module.modules())
        self._tables = [table for part in parts for key in _MEMBERS if (table := vars(part)[key])]
        self._members = list(self._current_members())
        self._methods: Any = [(x, x.forward) for x in {type(part) for part in parts}]
        shared = [vars(torch.nn.modules.module)[f"_global{key}"] for key in HOOKS]
        found = {id(each): each for part in parts for each in _containers(vars(part))}
        # Most are empty tables of hooks, which need no copy to be compared with.
        self._empty = [each for each in (*found.values(), *shared) if not each]
        self._containers = [each for each in (*found.values(), *shared) if each]
        self._copies = list(map(copy.copy, self._containers))

        self.trained = [each for each in module.parameters() if each.requires_grad][:1]
        self.is_training = any(part.training for part in parts)
        tables = [*shared, *(vars(part)[key] for part in parts[1:] for key in HOOKS)]
        hooks = [hook for table in tables for hook in table.values()]
        replaced = (vars(part)["forward"] for part in parts[1:] if "forward" in vars(part))
        hooks += [each for each in replaced if not isinstance(each, stand_in)]
        self.has_hooks, homes = bool(hooks), (getattr(x, "__module__", "") for x in hooks)
        self.has_foreign_hooks = not all(home.startswith("transformers.") for home in homes)

    def has_changed(self) -> bool:
        try:
            return not (
                self._writes == self._ledger.writes
                and all(map(operator.is_, self._current_members(), self._members))
                and sum(map(len, self._tables)) == len(self._members)
                and not any(self._empty)
                and self._containers == self._copies
                and all(kind.forward is method for kind, method in self._methods)
            )
        except (RuntimeError, ValueError):  # Only another tensor or array is compared by value.
            return True

    def _current_members(self) -> Iterator[Any]:
        return itertools.chain.from_iterable(map(dict.values, self._tables))


def _containers(value: Any, depth: int = 4) -> Iterator[Any]:
    """The dicts, lists and sets that hold a module's settings, and its config's."""
    value = vars(value) if isinstance(value, transformers.PretrainedConfig) else value
    if isinstance(value, dict | list | set) and depth:
        yield value
        named = value.items() if isinstance(value, dict) else enumerate(value)
        for each in (each for key, each in named if key not in _BOOKKEEPING):
            yield from _containers(each, depth - 1)


def _watch(tensor: Any, ledger: Ledger) -> None:
    tensor._is_param = isinstance(tensor, torch.nn.Parameter)  # PyTorch marks subclasses so.
    tensor.__class__, tensor.ledger, tensor.address = Watched, ledger, tensor.data_ptr()


def _watched_in(values: Any) -> list[Watched]:
    return [each for each in pytree.tree_leaves(values) if isinstance(each, Watched)]

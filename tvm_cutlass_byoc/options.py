"""The options of tuning and code generation, under the names of TVM's own CUTLASS backend."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

from .errors import CutlassError
from .gpus import GPUS, Card, Gpu
from .runtime.device import gpu_info

FLOAT32_MODES = ("exact", "3xtf32", "tf32", "float16")


@dataclass(frozen=True)
class Options:
    """docs/tuning.md describes each field."""

    sm: int
    float32: str = "exact"
    use_fast_math: bool = False
    tune: bool = True
    profile_all: bool = False
    profile_all_alignments: bool = False
    find_first_valid: bool = False
    split_k_slices: tuple[int, ...] | None = None
    sizes: tuple[Mapping[str, int], ...] = ()
    budget: float | None = None
    log: str | None = None
    tracker: str | None = None
    threads: int | None = None
    tmp_dir: str | None = None
    dump_dir: str | None = None
    multiprocessors: int | None = None
    card: Card | None = None
    quantize: str | None = None
    collectives: bool = False

    @classmethod
    def parse(cls, given: Mapping[str, Any] | None) -> "Options":
        if unknown := sorted(str(name) for name in given or {} if name not in _PARSERS):
            raise CutlassError(
                f"Unknown option {', '.join(map(repr, unknown))}. "
                f"The options are {', '.join(sorted(_PARSERS))}."
            )
        values = {}
        for name, value in (given or {}).items():
            parse, expected = _PARSERS[name]
            try:
                if value is not None:
                    values[str(name)] = parse(value)
            except (TypeError, ValueError, AttributeError):
                raise CutlassError(f"Option {name} is {value!r}; it must be {expected}.") from None
        values = _from_tvms_names(values)
        card = gpu_info()
        if "sm" not in values:
            values["sm"] = cls.parse({"sm": card.sm if card else 90}).sm
        if "quantize" in values and not GPUS[values["sm"]].has_float8:
            raise CutlassError(
                f"A GPU of sm {values['sm']} has no fp8 tensor cores. Build without quantize, or "
                "for Ada or later: sm 89 and up."
            )
        if values.get("collectives") and not GPUS[values["sm"]].own_target:
            known = ", ".join(str(gpu.sm) for gpu in GPUS.values() if gpu.own_target)
            raise CutlassError(f"Option collectives is for sm {known}, and not {values['sm']}.")
        if card and card.sm == values["sm"] and "tracker" not in values:
            values.setdefault("multiprocessors", card.multiprocessors)
            # Hopper's cost is fitted whole, on such a card, and the other families' must match it.
            if card.speeds and not GPUS[card.sm].has_wgmma:
                values.setdefault("card", card.speeds)
        return cls(**values)

    @classmethod
    def without_quantize(cls, given: Mapping[str, Any]) -> "Options":
        """For the ways in that have no step at which to calibrate."""
        if (options := cls.parse(given)).quantize:
            raise CutlassError("Only compile_model and optimize take the option quantize.")
        return options

    @functools.cached_property
    def gpu(self) -> Gpu:
        typical = GPUS[self.sm]
        multiprocessors = self.multiprocessors or typical.multiprocessors
        return replace(typical, multiprocessors=multiprocessors, card=self.card or typical.card)

    def numerics(self) -> "Options":
        """Only the options that change what a kernel computes, or where it runs."""
        numerics = Options(self.sm, self.float32, self.use_fast_math, quantize=self.quantize)
        return replace(numerics, multiprocessors=self.multiprocessors, card=self.card)

    def to_dict(self) -> dict[str, Any]:
        """The options that differ from their defaults, as `parse` and `RunCodegen` take them."""
        defaults = {field.name: field.default for field in fields(self)}
        return {name: value for name, value in asdict(self).items() if value != defaults[name]}


def _from_tvms_names(values: dict[str, Any]) -> dict[str, Any]:
    """TVM's own backend has other names for two of the options."""
    if values.pop("use_3xtf32", False) and values.setdefault("float32", "3xtf32") != "3xtf32":
        raise CutlassError(f"use_3xtf32 contradicts float32={values['float32']!r}; drop one.")
    if not values.pop("use_multiprocessing", True):
        values["threads"] = 1
    return values


def _integer(value: Any) -> int:
    # TVM hands some integers over as IntImm.
    number = getattr(value, "value", value)
    if isinstance(number, str | bytes) or int(number) != number:
        raise ValueError
    return int(number)


def _positive(value: Any) -> int:
    if _integer(value) < 1:
        raise ValueError
    return _integer(value)


def _one_of(choices: Sequence[Any], read: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda value: choices[choices.index(read(value))]


def _seconds(value: Any) -> float:
    if not float(value) >= 0:
        raise ValueError
    return float(value)


def _slices(value: Any) -> tuple[int, ...]:
    if not len(value):
        raise ValueError
    return tuple(map(_positive, value))


def _sizes(value: Any) -> tuple[dict[str, int], ...]:
    return tuple({str(name): _positive(size) for name, size in at.items()} for at in value)


def _card(value: Any) -> Card:
    if isinstance(value, Card):
        return value
    return Card(**{str(name): _positive(figure) for name, figure in value.items()})


_FLAG = (_one_of((False, True), _integer), "True or False")
_PATH = (os.fspath, "a path")
_PARSERS: dict[str, tuple[Callable[[Any], Any], str]] = {
    "sm": (_one_of(tuple(GPUS), _integer), f"one of {tuple(GPUS)}: Ampere or later"),
    "float32": (_one_of(FLOAT32_MODES, str), f"one of {FLOAT32_MODES}"),
    "quantize": (_one_of(("float8",), str), "'float8'"),
    "use_3xtf32": _FLAG,
    "use_fast_math": _FLAG,
    "tune": _FLAG,
    "collectives": _FLAG,
    "profile_all": _FLAG,
    "profile_all_alignments": _FLAG,
    "find_first_valid": _FLAG,
    "split_k_slices": (_slices, "a list of positive integers"),
    "sizes": (_sizes, "a list such as [{'batch': 8, 'seq': 128}]"),
    "budget": (_seconds, "a number of seconds"),
    "log": _PATH,
    "tracker": (str, "'host:port/key'"),
    "use_multiprocessing": _FLAG,
    "threads": (lambda value: None if value == -1 else _positive(value), "a count, or -1 for all"),
    "tmp_dir": _PATH,
    "dump_dir": _PATH,
    "multiprocessors": (_positive, "a positive integer"),
    "card": (_card, "such as {'rate': 512, 'bandwidth': 150, 'l2_mib': 48}"),
}

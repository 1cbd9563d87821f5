"""The attributes of a Relay call. One that no converter reads is refused, unless it is inert."""

from typing import Any

from ..settings import Settings
from .objects import Object

_DEVICES = ("device_type", "virtual_device", "is_fixed", "constrain_result", "constrain_body")
_CUBIC = ("cubic_alpha", "cubic_exclude")
# Attributes that cannot change the results that we give, whatever their values are.
_INERT = {
    # These attributes repeat what the operands say.
    **dict.fromkeys(("nn.dense", "nn.matmul"), ("units",)),
    **{f"nn.conv{n}d": ("channels", "kernel_size") for n in (1, 2, 3)},
    **{f"nn.conv{n}d_transpose": ("channels", "kernel_size") for n in (1, 2, 3)},
    "arange": ("start", "stop", "step"),
    "gather_nd": ("index_rank",),
    "broadcast_to": ("dtype",),
    "contrib_reverse_reshape": ("reverse",),
    # A dyn op shares the attributes of the static one, and leaves those of its operands unset.
    "dyn.reshape": ("newshape",),
    "dyn.tile": ("reps",),
    "dyn.squeeze": ("axis",),
    "dyn.one_hot": ("depth",),
    "dyn.strided_slice": ("begin", "end", "strides"),
    "dyn.broadcast_to": ("shape", "dtype"),
    **dict.fromkeys(("dyn.full", "dyn.zeros", "dyn.ones"), ("shape",)),
    # These attributes serve training, or a compiler's choices.
    "nn.dropout": ("rate",),
    "annotation.cast_hint": ("dtype",),
    "on_device": _DEVICES,
    "device_copy": ("src_dev_type", "dst_dev_type", "src_virtual_device", "dst_virtual_device"),
    # These attributes belong to modes that are refused.
    **{f"image.resize{n}d": (*_CUBIC, "roi", "extrapolation_value") for n in (1, 2, 3)},
}
_NEUTRAL = {"reverse": "0", "allowzero": "0"}


class Attributes(Settings):
    """Reads the fields of an object as `Object` does, and notes each read."""

    def __init__(self, op: str, source: Object) -> None:
        super().__init__(source.fields, _NEUTRAL)
        self._source = source
        self.ignore(*_INERT.get(op, ()))

    def integer(self, name: str, default: int | None = None) -> int:
        return self._noting(name).integer(name, default)

    def real(self, name: str) -> float:
        return self._noting(name).real(name)

    def text(self, name: str) -> str:
        return self._noting(name).text(name)

    def boxed(self, name: str) -> Any:
        return self._noting(name).boxed(name)

    def one_of(self, name: str, *choices: Any) -> Any:
        return Settings({name: self.text(name) or choices[0]}).one_of(name, *choices)

    def _noting(self, name: str) -> Object:
        self.ignore(name)
        return self._source

    def _describe(self, name: str) -> str:
        """The stored number may be the index of an object, which would tell the user nothing."""
        return repr(name)

"""Hands an ATen op's arguments to its converter, and refuses by name those that it does not take.

A converter's parameter takes the argument that has its name in the op's schema. Required arguments
that are left fill the other parameters in order. So an optional argument reaches only a converter
that names it, and must otherwise be at its default.
"""

import functools
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ..settings import Settings
from .sites import Converter, Site

_HARMLESS = (
    *("dtype", "half_to_float"),  # The site gives the result's type.
    *("device", "memory_format", "pin_memory", "non_blocking", "copy"),  # Storage.
    *("cudnn_enable", "cudnn_enabled", "path", "implicit"),  # The choice of a kernel.
    *("sparse", "sparse_grad", "scale_grad_by_freq", "momentum"),  # Training.
    *("stable", "sorted"),  # Our sorts are always both.
)


def call(convert: Converter, site: Site, args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    if not isinstance(site.node.target, torch._ops.OpOverload):
        return convert(site, *args, **keywords)
    schema = site.node.target._schema.arguments
    defaults = {each.name: each.default_value for each in schema if each.has_default_value()}
    values = defaults | dict(zip((each.name for each in schema), args, strict=False), **keywords)
    given = Settings(values, defaults | {"layout": values.get("layout") and torch.strided})
    given.ignore(*_HARMLESS)

    parameters, rest = _parameters(convert)
    named = {name: given[name] for name in parameters if name in values}
    required = [a.name for a in schema if a.name not in (*defaults, *named, *_HARMLESS)]
    operands = [given[name] for name in required] if rest else []
    others = (name for name in parameters if name not in named)
    named |= {parameter: given[name] for parameter, name in zip(others, required, strict=False)}
    given.refuse_unread()
    return convert(site, *operands, **named)


@functools.cache
def _parameters(convert: Converter) -> tuple[list[str], bool]:
    """The names after the site, and whether the converter takes any number of operands."""
    _, *parameters = inspect.signature(convert).parameters.values()
    names = [each.name for each in parameters if each.kind != each.VAR_POSITIONAL]
    return names, len(names) < len(parameters)

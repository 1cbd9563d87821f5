"""A workload as JSON, which is how a partition carries it."""

import json
import re
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np

from .. import workloads
from .base import Symbol, Workload
from .views import ROW, Declined

VERSION = 2
_KINDS = {name: kind for name, kind in vars(workloads).items() if is_dataclass(kind)}


def to_text(workload: Workload) -> str:
    def plain(part: Any) -> Any:
        if isinstance(part, np.generic):
            return part.item()
        return {"kind": type(part).__name__} | {f.name: getattr(part, f.name) for f in fields(part)}

    return json.dumps([VERSION, workload], default=plain, separators=(",", ":"))


def from_text(text: str) -> Workload:
    version, stored = json.loads(text)
    if version not in (1, VERSION):
        raise Declined(f"its workload has format {version!r}, which needs a later release")
    return _read(stored)


def _upgraded(kind: Any, part: dict[str, Any]) -> dict[str, Any]:
    """Format 1 knew two norms, and tables of rows alone."""
    if kind is workloads.Norm and "subtracts_mean" in part:
        part["op"] = "layer_norm" if part.pop("subtracts_mean") else "rms_norm"
    if kind is workloads.Source and "wraps" in part:
        index = {"kind": "Index", "view": part["indices"], "axis": ROW, "wraps": part.pop("wraps")}
        part["indices"] = [index] if index["view"] else []
    return part


def _read(part: Any) -> Any:
    if isinstance(part, list):
        return tuple(map(_read, part))
    if isinstance(part, dict):
        kind: Any = _KINDS[part.pop("kind")]
        name = {"name": str(part.pop("name"))} if kind is Symbol else {}
        return kind(**name, **{key: _read(value) for key, value in _upgraded(kind, part).items()})
    # A symbol's name reaches C++ only as a string. Any other word may become code.
    if isinstance(part, str) and not re.fullmatch(r"[\w.]+", part, re.ASCII):
        raise Declined(f"its workload holds the text {part!r}")
    return part

"""The objects that `tvm.ir.save_json` writes: a list, whose entries name others by index."""

from __future__ import annotations

import base64
import json
import re
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ...errors import CutlassError
from ..tracing import files, limits
from .arrays import read_array

_TEXT_FORMAT = re.compile(rb"#\[version\s*=|v0\.0\.\d|(def @\w+|fn )\(|type \w+.* \{|free_var %")
_REMEDY = "Save the module with tvm.ir.save_json(mod), in a TVM that has Relay (0.7 to 0.19)."


@dataclass(frozen=True)
class Object:
    """One entry. The file does not say which fields are indices, so the caller does."""

    document: dict[str, Any] = field(repr=False)
    index: int

    @property
    def entry(self) -> dict[str, Any]:
        return self.document["nodes"][self.index]

    @property
    def kind(self) -> str:
        return self.entry["type_key"]

    @property
    def fields(self) -> dict[str, str]:
        return self.entry.get("attrs", {})

    def __bool__(self) -> bool:
        return self.index != 0

    def child(self, name: str) -> Object:
        return self._at(self.fields.get(name, 0))

    def children(self, name: str) -> list[Object]:
        return [self._at(index) for index in self.child(name).entry.get("data", ())]

    def integer(self, name: str, default: int | None = None) -> int:
        """A default serves a field that older releases of TVM lack."""
        return int(self.fields[name] if default is None else self.fields.get(name, default))

    def real(self, name: str) -> float:
        return float(self.fields[name])

    def text(self, name: str) -> str:
        """A string, which older releases store in place."""
        value = self.fields.get(name, "")
        return self.child(name).string() if value.isdigit() else value

    def boxed(self, name: str) -> Any:
        """A field that holds an integer object, a list of them, or None."""
        return self.child(name).unboxed()

    def unboxed(self, depth: int = 2) -> Any:
        if self.kind == "Array" and depth:
            return [self._at(index).unboxed(depth - 1) for index in self.entry.get("data", ())]
        if self.kind.startswith("runtime.Box"):
            return int(json.loads(self.string()))
        return self.integer("value") if self else None

    def string(self) -> str:
        if "repr_b64" in self.entry:
            return base64.b64decode(self.entry["repr_b64"]).decode()
        return str(self.entry.get("repr_str", ""))

    def array(self, name: str) -> np.ndarray:
        return read_array(base64.b64decode(self.document["b64ndarrays"][self.integer(name)]))

    def _at(self, index: str | int) -> Object:
        if not 0 <= int(index) < len(self.document["nodes"]):
            raise ValueError(f"it has no object {index}")
        return Object(self.document, int(index))


def read_root(path: files.PathLike) -> Object:
    data = files.read_unzipped(path, limits.RELAY_JSON_BYTES)
    count = data.count(b"{") + data.count(b"[")
    limits.check(f"The number of objects in {path}", count, limits.RELAY_JSON_OBJECTS)
    try:
        document = json.loads(data, strict=False)
    except (ValueError, RecursionError) as error:
        raise CutlassError(f"{path} is {_describe(data)}. {_REMEDY}") from error
    match document:
        case {"root": int(root), "nodes": list(nodes)} if 0 < root < len(nodes):
            return Object(document, root)
        case {"arg_nodes": _}:
            raise CutlassError(f"{path} is a graph that relay.build compiled. {_REMEDY}")
        case {"root_index": _}:
            raise CutlassError(
                f"{path} was saved by a TVM without Relay. If it holds Relax, read it with "
                "tvm.ir.load_json: it needs no frontend."
            )
    raise CutlassError(f"{path} is JSON, but no Relay module. {_REMEDY}")


def _describe(data: bytes) -> str:
    start = data[:4096].decode(json.detect_encoding(data), "replace").lstrip().encode()
    if _TEXT_FORMAT.match(start):
        return "in Relay's text format, which only Relay reads: parse it with relay.fromtext"
    if start.startswith(b"{"):
        return "truncated or damaged JSON"
    return f"not a Relay module: it is {files.describe(data)}"

"""Read an ONNX file and its external data."""

import graphlib
import math
import os
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from google.protobuf.message import DecodeError

from ...errors import CutlassError
from ..tracing import files, limits
from ..tracing.inputs import InputSpec
from ..tracing.source import MALFORMED, Block, SourceModel, SourceOp, listing
from ..tracing.values import DTYPES, Constant, constant, stored
from .attributes import read_attributes

OPSETS = range(11, 30)
_STANDARD_DOMAINS = ("", "ai.onnx")
_LITERALS = {
    "value_int": "int64",
    "value_ints": "int64",
    "value_float": "float32",
    "value_floats": "float32",
}


def read_model(path: files.PathLike) -> SourceModel:
    proto = _parse(path)
    opset = next(entry.version for entry in proto.opset_import if entry.domain in _STANDARD_DOMAINS)
    if opset not in OPSETS:
        raise CutlassError(
            f"{path} uses opset {opset}. Export it again with one from {OPSETS[0]} to "
            f"{OPSETS[-1]}, or convert it with onnx.version_converter."
        )
    try:
        _check_size(_external_tensors(proto))
        limits.check("The number of ops", _count_inlined(proto), limits.NODES)
        if proto.functions:
            proto = onnx.inliner.inline_local_functions(proto)
        reader = _GraphReader(Path(path).expanduser(), opset)
        weights = {tensor.name for tensor in proto.graph.initializer}
        inputs = [_input(info) for info in proto.graph.input if info.name not in weights]
        body, undefined = reader.block(proto.graph, 0)
    except (*MALFORMED, RuntimeError, onnx.checker.ValidationError) as error:
        raise CutlassError(f"{path} is a damaged ONNX model: {error}. Export it again.") from error
    if reader.absent:
        lost = "; ".join(f"{listing(names)} in {file!r}" for file, names in reader.absent.items())
        raise CutlassError(
            f"The external data of {path} is missing or truncated: {lost}. "
            "Copy the data files, whole, into the model's folder."
        )
    if missing := sorted(undefined - {spec.name for spec in inputs}):
        raise CutlassError(
            f"{path} uses weights or values that it does not hold: {listing(missing)}. "
            "Export it again, with its parameters."
        )
    return SourceModel(inputs, body, body.results)


def data_files(path: files.PathLike) -> set[str]:
    """The files that hold a model's external data, by their paths from its folder."""
    _check_size(tensors := _external_tensors(_parse(path)))
    entries = (entry for tensor in tensors for entry in tensor.external_data)
    return {PureWindowsPath(each.value).as_posix() for each in entries if each.key == "location"}


def dtype_name(code: int) -> str:
    name = onnx.helper.tensor_dtype_to_np_dtype(code).name
    if name not in DTYPES:
        raise CutlassError(
            f"The model uses the unsupported type {onnx.TensorProto.DataType.Name(code)}. "
            "Export it in float32, float16 or bfloat16."
        )
    return name


def _parse(path: files.PathLike) -> onnx.ModelProto:
    data = files.read(path, limits.ONNX_FILE_BYTES)
    kind = "truncated or damaged" if data.startswith(files.ONNX_START) else files.describe(data)
    problem = CutlassError(
        f"{path} is not a whole ONNX model: it is {kind}. "
        "Pass the .onnx file that the exporter wrote, or copy it again."
    )
    try:
        proto = onnx.load_model_from_string(data)
    except DecodeError as error:
        if "MaxDepth" in str(error):
            raise CutlassError(
                f"{path} nests its subgraphs more deeply than protobuf reads, which is about 30 "
                "levels. Export it with fewer branches inside one another."
            ) from error
        raise problem from error
    # The opsets are stored after the graph, so a file cut between fields parses without them.
    has_opset = any(entry.domain in _STANDARD_DOMAINS for entry in proto.opset_import)
    if not (proto.graph.output and has_opset):
        raise problem
    return proto


def _external_tensors(proto: onnx.ModelProto) -> list[onnx.TensorProto]:
    def within(nodes: Any) -> Iterator[onnx.TensorProto]:
        for attribute in (attribute for node in nodes for attribute in node.attribute):
            yield from (attribute.t, *attribute.g.initializer, *within(attribute.g.node))

    nodes = [node for body in (proto.graph, *proto.functions) for node in body.node]
    tensors = (*proto.graph.initializer, *within(nodes))
    return [each for each in tensors if each.data_location == onnx.TensorProto.EXTERNAL]


def _check_size(tensors: list[onnx.TensorProto]) -> None:
    """From the shapes alone, so that nothing is read or downloaded in vain."""
    widths = {
        code: onnx.helper.tensor_dtype_to_np_dtype(code).itemsize
        for code in onnx.helper.get_all_tensor_dtypes()
    }
    size = sum(abs(math.prod(each.dims)) * widths.get(each.data_type, 1) for each in tensors)
    limits.check("The size of the weights in bytes", size, limits.WEIGHT_BYTES)


def _count_inlined(proto: onnx.ModelProto) -> int:
    """The number of ops once functions are inlined, found without inlining them."""

    def ops(nodes: Any) -> Iterator[tuple[str, str, str]]:
        for node in nodes:
            yield node.domain, node.op_type, node.overload
            for attribute in node.attribute:
                yield from ops(attribute.g.node)

    if not proto.functions:
        return len(proto.graph.node)
    bodies = {(f.domain, f.name, f.overload): list(ops(f.node)) for f in proto.functions}
    counts: dict[tuple[str, str, str], int] = {}
    for op in graphlib.TopologicalSorter(bodies).static_order():
        counts[op] = min(1 + sum(counts[inner] for inner in bodies.get(op, ())), 2**63)
    return sum(counts.get(op, 1) for op in ops(proto.graph.node))


def _input(info: onnx.ValueInfoProto) -> InputSpec:
    if not info.type.HasField("tensor_type"):
        raise CutlassError(f"The input {info.name!r} is no tensor. Export the model with tensors.")
    tensor = info.type.tensor_type
    dims = [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in tensor.shape.dim
    ]
    return InputSpec(
        info.name, dtype_name(tensor.elem_type), dims if tensor.HasField("shape") else None
    )


class _GraphReader:
    def __init__(self, path: Path, opset: int) -> None:
        self.path, self.opset = path, opset
        self.absent: dict[str, list[str]] = {}  # Data file: the weights that it should hold.

    def block(self, graph: onnx.GraphProto, depth: int) -> tuple[Block, set[str]]:
        """The nodes that the outputs need, and the names that they take from outside."""
        limits.check("The nesting of subgraphs", depth, limits.NESTING)
        results = [info.name for info in graph.output]
        needed = set(results)
        nodes, constants = [], {}
        for node in reversed(graph.node):
            if needed.isdisjoint(node.output):
                continue
            read = [name if name in needed else "" for name in node.output]
            needed.difference_update(node.output)
            needed.update(name for name in node.input if name)
            prefix = "" if node.domain in _STANDARD_DOMAINS else f"{node.domain}."
            op = prefix + node.op_type
            attrs = {item.name: onnx.helper.get_attribute_value(item) for item in node.attribute}
            if op == "Constant":
                constants[node.output[0]] = self._literal(node.output[0], attrs)
                continue
            branches = []
            for key in ("then_branch", "else_branch") if op == "If" else ():
                branch, outer = self.block(attrs.pop(key), depth + 1)
                branches.append(branch)
                needed.update(outer)
            if op == "ConstantOfShape" and "value" in attrs:
                attrs["value"] = stored(node.name, self._array(attrs["value"]))
            settings = read_attributes(op, self.opset, attrs)
            nodes.append(
                SourceOp(op, list(node.input), read, settings, node.name, branches, self.opset)
            )
        for tensor in graph.initializer:
            if tensor.name in needed:
                constants[tensor.name] = stored(tensor.name, self._array(tensor))
        return Block(nodes[::-1], results, constants), needed - set(constants)

    def _literal(self, name: str, attrs: dict[str, Any]) -> Constant:
        match list(attrs.items()):
            case [("value", tensor)]:
                return stored(name, self._array(tensor))
            case [(kind, value)] if kind in _LITERALS:
                return constant(value, _LITERALS[kind])
        raise CutlassError(
            f"{self.path} gives the constant {name!r} as {listing(attrs)}, which is not supported. "
            "Export it again, with a dense tensor of numbers."
        )

    def _array(self, tensor: onnx.TensorProto) -> np.ndarray:
        dtype = np.dtype(dtype_name(tensor.data_type))
        if tensor.data_location != onnx.TensorProto.EXTERNAL:
            return onnx.numpy_helper.to_array(tensor)
        entries = {entry.key: entry.value for entry in tensor.external_data}
        file, offset = self._data_file(entries["location"]), int(entries.get("offset", 0))
        count = math.prod(tensor.dims)
        size = count * dtype.itemsize
        if min(offset, *tensor.dims, 0) < 0 or int(entries.get("length", size)) != size:
            raise ValueError(f"the stored size of {tensor.name!r} does not suit its shape")
        try:
            if file.is_file() and offset + size <= file.stat().st_size:
                return np.fromfile(file, dtype, count, offset=offset).reshape(tensor.dims)
        except OSError as error:
            raise CutlassError(f"Cannot read {file}: {error.strerror}. Check the file.") from error
        except MemoryError as error:
            raise CutlassError(
                f"The weights of {self.path} do not fit this machine's memory. Use a larger one."
            ) from error
        self.absent.setdefault(entries["location"], []).append(tensor.name)
        return np.zeros(())

    def _data_file(self, location: str) -> Path:
        relative = PureWindowsPath(location)  # It reads both kinds of slash.
        file = self.path.parent.joinpath(*relative.parts)
        is_relative = not relative.anchor and ".." not in relative.parts
        if not (is_relative and any(map(file.resolve().is_relative_to, self._homes()))):
            raise CutlassError(
                f"{self.path} keeps weights in {location!r}, outside its folder, which is never "
                "read. Save the model with its data beside it."
            )
        return file

    def _homes(self) -> Iterator[Path]:
        """The folders that a link to a data file may lead into."""
        folder, target = self.path.parent.resolve(), self.path.resolve().parent
        yield from (folder, target)
        # A store of linked files, such as HuggingFace's cache, spreads them over its subfolders.
        if (store := Path(os.path.commonpath([folder, target]))).name:
            yield store
        for snapshots in folder.parents:
            if snapshots.name == "snapshots" and snapshots.parent.name.startswith("models--"):
                yield snapshots.parents[1]

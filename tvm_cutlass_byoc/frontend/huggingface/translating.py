"""An exported program becomes Relax: by `aten.CONVERTERS`, else by TVM's own importer."""

from __future__ import annotations

import functools
import operator
from typing import Any

import ml_dtypes
import numpy as np
import torch
import tvm
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from tvm import relax
from tvm.relax.frontend.torch.exported_program_translator import ExportedProgramImporter

from tvm_cutlass_byoc.errors import CutlassError
from tvm_cutlass_byoc.frontend.huggingface import aten
from tvm_cutlass_byoc.frontend.huggingface.exporting import WRAPPED
from tvm_cutlass_byoc.frontend.huggingface.inputs import Input, Range

_SIZE_OPS = {"Add": operator.add, "Mul": operator.mul, "FloorDiv": operator.floordiv}
_SIZE_OPS |= {"Mod": operator.mod, "PythonMod": operator.mod, "Pow": aten.size_power}
_SIZE_OPS |= {"Max": tvm.tirx.max, "Min": tvm.tirx.min}


def translate(
    program: ExportedProgram, inputs: list[Input], output_names: list[str]
) -> tuple[tvm.IRModule, dict[str, np.ndarray]]:
    """The module, and views of its weights."""
    return _Translator(program, inputs).run(output_names)


class _Translator:
    def __init__(self, program: ExportedProgram, inputs: list[Input]) -> None:
        self.program, self.inputs = program, inputs
        self.importer = ExportedProgramImporter()
        self.importer.block_builder = self.builder = relax.BlockBuilder()
        self.values = self.importer.env
        self.ranges: dict[Range, tvm.tirx.Var] = {}
        self.symbols: dict[Any, tvm.tirx.Var] = {}

    def run(self, output_names: list[str]) -> tuple[tvm.IRModule, dict[str, np.ndarray]]:
        specs = self.program.graph_signature.output_specs
        returned = zip(self.program.graph.output_node().args[0], specs, strict=True)
        outputs = [node for node, spec in returned if spec.kind == OutputKind.USER_OUTPUT]
        nodes = _needed_by(outputs, self.program.graph)
        calls = [node for node in nodes if node.op == "call_function"]
        self._refuse_unsupported(calls)

        variables, params = self._declare(set(nodes))
        attrs = {"num_input": len(self.inputs), "output_names": output_names}
        if self.ranges:
            attrs["tir_var_lower_bound"] = {each.name: each.low for each in self.ranges}
            attrs["tir_var_upper_bound"] = {each.name: each.high for each in self.ranges}
        with self.builder.function("main", variables, attrs):
            with self.builder.dataflow():
                for node in calls:
                    self.values[node] = self._convert(node)
                result = self.builder.emit_output(relax.Tuple([self.values[n] for n in outputs]))
            self.builder.emit_func_output(result)
        return self.builder.get(), params

    def _refuse_unsupported(self, calls: list[torch.fx.Node]) -> None:
        unsupported = {
            node.target.__name__
            for node in calls
            if not _is_size(node) and _family(node) not in aten.CONVERTERS
            if node.target.__name__ not in self.importer.convert_map
        }
        if unsupported:
            raise CutlassError(
                f"The model uses unsupported PyTorch ops: {', '.join(sorted(unsupported))}. "
                "Replace them, or export the model to ONNX and use from_onnx."
            )

    def _declare(self, needed: set[torch.fx.Node]) -> tuple[list[relax.Var], dict[str, np.ndarray]]:
        """Inputs and weights become variables. Buffers, such as position ids, become constants."""
        program, described = self.program, iter(self.inputs)
        tensors = {**program.state_dict, **program.constants}
        inputs, weights, params = [], [], {}
        placeholders = program.graph.find_nodes(op="placeholder")
        for node, spec in zip(placeholders, program.graph_signature.input_specs, strict=True):
            if spec.kind == InputKind.USER_INPUT:
                self.values[node] = self._declare_input(next(described), node.meta["val"])
                inputs.append(self.values[node])
            elif node in needed and spec.kind == InputKind.PARAMETER:
                name = spec.target.removeprefix(f"{WRAPPED}.")
                params[name] = _as_numpy(tensors[spec.target])
                self.values[node] = relax.Var(name, self._type_of(node.meta["val"]))
                weights.append(self.values[node])
            elif node in needed:
                array = _as_numpy(tensors[spec.target])
                self.values[node] = relax.const(array, array.dtype.name)
        return inputs + weights, params

    def _declare_input(self, described: Input, sample: torch.Tensor) -> relax.Var:
        for size, traced in zip(described.shape, sample.shape, strict=True):
            if isinstance(size, Range):
                symbol = self.ranges.setdefault(size, tvm.tirx.Var(size.name, "int64"))
                self.symbols[traced.node.expr] = symbol
        return relax.Var(described.name, self._type_of(sample))

    def _convert(self, node: torch.fx.Node) -> Any:
        traced, name = node.meta["val"], node.target.__name__
        if _is_size(node):
            return self._size(traced)
        wanted = self._type_of(traced) if isinstance(traced, torch.Tensor) else None
        try:
            if _family(node) in aten.CONVERTERS:
                args, kwargs = torch.fx.map_arg((node.args, node.kwargs), self.values.__getitem__)
                result = aten.CONVERTERS[_family(node)](
                    aten.Site(self.builder, wanted), *args, **kwargs
                )
            else:
                result = self.importer.convert_map[name](node)
            if wanted is None:
                return result
            result = result if isinstance(result, relax.Var) else self.builder.emit(result)
            # PyTorch's own types catch a converter that misreads its arguments.
            if not _is_same_type(result.ty, wanted):
                raise ValueError(f"it gives {result.ty} where PyTorch gives {wanted}")
        except Exception as error:
            raise CutlassError(
                f"This use of the PyTorch op {name} is unsupported: {error}. "
                "Try a static batch and seq, or export the model to ONNX and use from_onnx."
            ) from error
        return result

    def _type_of(self, tensor: torch.Tensor) -> relax.TensorType:
        shape = [self._size(size) for size in tensor.shape]
        return relax.TensorType(shape, str(tensor.dtype).removeprefix("torch."))

    def _size(self, size: Any) -> Any:
        """An integer, a SymInt or a SymPy expression, for TVM."""
        size = size.node.expr if isinstance(size, torch.SymInt) else size
        if isinstance(size, int) or size.is_Integer:
            return int(size)
        if size in self.symbols:
            return self.symbols[size]
        if type(size).__name__ not in _SIZE_OPS:
            raise CutlassError(
                f"The model computes the size {size}, which is unsupported. "
                "Pass a static batch and seq."
            )
        return functools.reduce(_SIZE_OPS[type(size).__name__], map(self._size, size.args))


def _needed_by(outputs: list[torch.fx.Node], graph: torch.fx.Graph) -> list[torch.fx.Node]:
    needed = set(outputs)
    for node in reversed(graph.nodes):
        if node in needed:
            needed.update(node.all_input_nodes)
    return [node for node in graph.nodes if node in needed]


def _family(node: torch.fx.Node) -> str:
    return node.target.__name__.partition(".")[0]


def _is_size(node: torch.fx.Node) -> bool:
    return isinstance(node.meta.get("val"), int | torch.SymInt)


def _is_same_type(found: relax.Type, wanted: relax.TensorType) -> bool:
    return relax.analysis.type_base_check(wanted, found) == relax.analysis.BaseCheckResult.PASS


def _as_numpy(tensor: torch.Tensor) -> np.ndarray:
    tensor = tensor.detach().contiguous()
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return tensor.numpy()

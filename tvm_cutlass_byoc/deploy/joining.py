"""Joins a dense layer and the attention that reads it into one call, which may be one kernel.

    qkv, *moments = dense(x, w)
    h = attention(qkv, mask)        =>    qkv, *moments, h = joined(x, w, mask)

The joined function holds both partitions with their plans, for the sizes that its kernel leaves.
"""

from collections import defaultdict
from collections.abc import Sequence

import tvm
from tvm import relax

from ..configs import HopperProjectedAttention
from ..options import Options
from ..patterns import ir, partitions, read_workload
from ..patterns.partitions import JOINED, without_uncalled
from ..workloads import Attention, Declined, Gemm, ProjectedAttention


def join_projections(mod: tvm.IRModule, options: Options) -> tvm.IRModule:
    joiner, main = _Joiner(mod.clone(), options), mod["main"]
    blocks = [type(block)(joiner.join_all(block.bindings)) for block in main.body.blocks]
    body = relax.SeqExpr(blocks, main.body.body)
    joined = relax.Function(main.params, body, main.ret_ty, main.is_pure, main.attrs)
    joiner.mod["main"] = relax.BlockBuilder(joiner.mod).normalize(joined)
    return without_uncalled(joiner.mod)


class _Joiner:
    def __init__(self, mod: tvm.IRModule, options: Options) -> None:
        self.mod, self._options = mod, options
        self._workloads = {name: read_workload(function) for name, function in partitions(mod)}
        self._joined: dict[tuple[relax.GlobalVar, relax.GlobalVar], relax.GlobalVar] = {}
        self._values = {binding.var: binding.value for binding in ir.bindings(mod["main"].body)}
        self._readers: dict[relax.Expr, list[relax.Var | None]] = defaultdict(list)
        for var, value in (*self._values.items(), (None, mod["main"].body.body)):
            for operand in ir.operands(value):
                self._readers[operand].append(var)

    def join_all(self, bindings: Sequence[relax.Binding]) -> list[relax.Binding]:
        """The joined call takes the attention's place, because a mask may come after the layer."""
        places = {binding.var: place for place, binding in enumerate(bindings)}
        replaced: dict[relax.Var, list[relax.Binding]] = {}
        for attention, place in places.items():
            if (layer := self._layer_of(attention)) is None:
                continue
            items = self._readers[layer] if isinstance(layer.ty, relax.TupleType) else []
            readers = (reader for item in items for reader in self._readers[item])
            if layer in places and all(places.get(r, place) >= place for r in readers):
                replaced |= {var: [] for var in (layer, *items)}
                replaced[attention] = self._call(layer, items, attention)
        return [new for binding in bindings for new in replaced.get(binding.var, [binding])]

    def _layer_of(self, attention: relax.Var) -> relax.Var | None:
        """The layer whose first result this attention alone reads, if one kernel does both."""
        if not isinstance(second := self._workload_of(attention), Attention):
            return None
        layer = packed = self._values[attention].args[0]
        if isinstance(item := self._values.get(packed), relax.TupleGetItem):
            layer = item.tuple_value
            # Anything but an item, such as a call that takes the whole tuple, counts as the first.
            indices = [getattr(self._values.get(r), "index", 0) for r in self._readers[layer]]
            if item.index or indices.count(0) > 1:
                return None
        first = self._workload_of(layer)
        if not isinstance(first, Gemm) or len(self._readers[packed]) > 1:
            return None
        try:
            workload = ProjectedAttention.of(first, second)
        except Declined:
            return None
        return layer if any(HopperProjectedAttention.candidates(workload, self._options)) else None

    def _workload_of(self, var: relax.Expr) -> object:
        value = self._values.get(var)
        return self._workloads.get(value.op) if isinstance(value, relax.Call) else None

    def _call(
        self, layer: relax.Var, items: Sequence[relax.Var], attention: relax.Var
    ) -> list[relax.Binding]:
        first, second = self._values[layer], self._values[attention]
        types = [*(layer.ty.fields if items else [layer.ty]), attention.ty]
        if (first.op, second.op) not in self._joined:
            symbol = f"cutlass_projected_attention_{len(self._joined)}"
            builder = relax.BlockBuilder(self.mod)
            function = self._function(first, second).with_attr("global_symbol", symbol)
            self._joined[first.op, second.op] = builder.add_func(function, symbol)
            self.mod = builder.get()
        results = relax.DataflowVar("results", relax.TupleType(types))
        call = relax.Call(self._joined[first.op, second.op], [*first.args, *second.args[1:]])
        indices = {item: self._values[item].index for item in items} | {attention: len(types) - 1}
        values = {results: call} | {v: relax.TupleGetItem(results, i) for v, i in indices.items()}
        return [relax.VarBinding(var, value) for var, value in values.items()]

    def _function(self, first: relax.Call, second: relax.Call) -> relax.Function:
        arguments = [*first.args, *second.args[1:]]
        parameters = [relax.Var(f"p{n}", argument.ty) for n, argument in enumerate(arguments)]
        builder = relax.BlockBuilder()

        def call(name: relax.GlobalVar, arguments: Sequence[relax.Expr]) -> relax.Var:
            part = relax.utils.copy_with_new_vars(self.mod[name])
            part = part.without_attr("Codegen").without_attr("global_symbol")
            return builder.emit(relax.Call(builder.emit(part, "part"), arguments))

        with builder.function("joined", parameters, {"Codegen": "cutlass", JOINED: True}):
            layer = call(first.op, parameters[: len(first.args)])
            count = len(layer.ty.fields) if isinstance(layer.ty, relax.TupleType) else 0
            results = [builder.emit(layer[index]) for index in range(count)] or [layer]
            results.append(call(second.op, [results[0], *parameters[len(first.args) :]]))
            builder.emit_func_output(results)
        return builder.get()["joined"]

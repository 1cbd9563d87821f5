"""Makes a partitioned encoder compute only the tokens that its attention mask keeps.

    h = embed(ids)                      h = pack(embed(ids))
    h = attention(dense(h), mask)  =>   h = attention(dense(h, table), mask, table)
    return norm(h)                      return unpack(norm(h, table))

Tensors keep their shapes. The kernels read from the table how many rows are in use.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass

import sympy
import tvm
from tvm import relax

from ..errors import CutlassError
from ..patterns import ir, partitions, read_workload
from ..patterns.partitions import PACKING, UPPER_BOUNDS, without_uncalled
from ..workloads import Attention, Gemm, Norm, View, Workload
from ..workloads.sizes import ONE, ZERO, Size, product
from ..workloads.views import COLUMN, INNER, OUTER, ROW
from .packing import Packing


@dataclass(frozen=True)
class _Call:
    """An offloaded call that computes each token from that token, or from its sequence."""

    value: relax.Call
    token_arguments: frozenset[int]
    bias_argument: int | None


def without_padding(mod: tvm.IRModule) -> tvm.IRModule:
    main = mod["main"]
    if len(main.body.blocks) != 1:
        raise _refusal("its main function is not a single block")
    values = {binding.var: binding.value for binding in ir.bindings(main.body)}
    calls, bias = _encoder(values, _sampled_workloads(mod))
    most = _at_upper_bounds(bias.ty.shape.values[0], main)

    builder = relax.BlockBuilder(mod.clone())
    for name in dict.fromkeys(call.value.op for call in calls.values()):
        function = mod[name]
        table = relax.Var("packing", relax.TensorType([most + 2], "int32"))
        symbol = f"{name.name_hint}_packed"
        attributes = {**function.attrs, PACKING: True, "global_symbol": symbol}
        packed = relax.Function([*function.params, table], function.body, function.ret_ty)
        builder.add_func(relax.utils.copy_with_new_vars(packed).with_attrs(attributes), symbol)
    mod = builder.get()
    # The first call to be packed comes before the first attention, and needs the mask already.
    mod["main"] = _Packer(mod, calls, bias, most).visit_expr(_with_first(main, bias, values))
    mod["main"] = relax.analysis.remove_all_unused(mod["main"])
    return without_uncalled(mod)


def _at_upper_bounds(size: tvm.ir.Expr, main: relax.Function) -> int:
    """The size may be a product: multiple choice runs a sequence for each choice of a question."""
    analyzer = tvm.sym.Analyzer()
    for symbol in tvm.tirx.analysis.undefined_vars(size):
        analyzer.bind(symbol, tvm.tirx.IntImm("int64", int(main.attrs[UPPER_BOUNDS][symbol.name])))
    return int(analyzer.simplify(size))


def _with_first(
    main: relax.Function, var: relax.Var, values: Mapping[relax.Var, relax.Expr]
) -> relax.Function:
    """`main` with the bindings that `var` depends on ahead of the others."""
    needed = {var}
    for other, value in reversed(list(values.items())):
        if other in needed:
            needed.update(ir.operands(value))
    blocks = [
        type(block)(sorted(block.bindings, key=lambda binding: binding.var not in needed))
        for block in main.body.blocks
    ]
    body = relax.SeqExpr(blocks, main.body.body)
    return relax.Function(main.params, body, main.ret_ty, main.is_pure, main.attrs)


def _sampled_workloads(mod: tvm.IRModule) -> dict[relax.GlobalVar, Workload]:
    """Each symbol is a large prime, so that two sizes are equal only if they always are."""
    workloads = {name: read_workload(function) for name, function in partitions(mod)}
    names = {symbol.name for w in workloads.values() for symbol in w.signature.symbols}
    primes = dict(zip(names, map(int, sympy.primerange(2**40, 2**41)), strict=False))
    return {
        name: workload.at([primes[symbol.name] for symbol in workload.signature.symbols])
        for name, workload in workloads.items()
    }


def _encoder(
    values: Mapping[relax.Var, relax.Expr], workloads: Mapping[relax.GlobalVar, Workload]
) -> tuple[dict[relax.Var, _Call], relax.Var]:
    """The calls that pass tokens to or from the attention layers, and those layers' one mask."""
    offloaded = {
        var: (value, workloads[value.op])
        for var, value in values.items()
        if isinstance(value, relax.Call) and value.op in workloads
    }
    layers = {var: pair for var, pair in offloaded.items() if isinstance(pair[1], Attention)}
    masks = {_mask(*pair) for pair in layers.values()}
    if len(masks) != 1 or None in masks:
        raise _refusal("its attention layers are not all self-attention with one padding mask")
    shape = next(iter(layers.values()))[1].outputs[0].shape
    tokens = shape[OUTER] * shape[ROW]
    calls = {var: call for var, pair in offloaded.items() if (call := _by_token(*pair, tokens))}
    if not layers.keys() <= calls.keys():
        raise _refusal("its attention does not read queries, keys and values token by token")

    def origin(var: relax.Expr) -> relax.Expr:
        value = values.get(var)
        return value.tuple_value if isinstance(value, relax.TupleGetItem) else var

    neighbours: dict[relax.Var, set[relax.Var]] = {var: set() for var in calls}
    for var, call in calls.items():
        for source in {origin(call.value.args[n]) for n in call.token_arguments} & calls.keys():
            neighbours[var].add(source)
            neighbours[source].add(var)
    reached, pending = set(layers), list(layers)
    while pending:
        fresh = neighbours[pending.pop()] - reached
        reached |= fresh
        pending += fresh

    # What TVM computes between two layers might carry padded positions into kept ones.
    unpacked: set[relax.Expr] = set()
    for var, value in values.items():
        operands = set(ir.operands(value))
        if var in reached and operands & unpacked:
            raise _refusal("work that is not token by token lies between its layers")
        if origin(var) not in reached and any(
            o in unpacked or origin(o) in reached for o in operands
        ):
            unpacked.add(var)
    return {var: call for var, call in calls.items() if var in reached}, masks.pop()


def _refusal(reason: str) -> CutlassError:
    return CutlassError(
        f"This model's padding cannot be dropped: {reason}. Compile it without drop_padding."
    )


def _mask(call: relax.Call, attention: Workload) -> relax.Var | None:
    """The bias, if it is one whole tensor with a value for each token."""
    if not isinstance(attention, Attention) or (bias := attention.bias) is None:
        return None
    batch, _, queries, keys = bias.shape
    shape = attention.signature.buffers[bias.buffer].shape
    whole = View.whole(bias.buffer, bias.dtype, (batch, ONE, ONE, keys)).broadcast(bias.shape)
    is_mask = bias == whole and (shape[0], shape[-1], product(shape)) == (batch, keys, batch * keys)
    return call.args[bias.buffer] if is_mask and len(shape) > 1 and queries == keys else None


def _by_token(call: relax.Call, workload: Workload, tokens: Size) -> _Call | None:
    varying, shared = _split_operands(workload)
    buffers = workload.signature.buffers

    def holds_tokens(view: View) -> bool:
        """Whether its buffer has one run of elements a token, and each row lies in its own."""
        width = product(buffers[view.buffer].shape).divided_by(tokens)
        reach = view.offset.coefficient + sum(
            (view.shape[axis].coefficient - 1) * view.strides[axis].coefficient
            for axis in (INNER, COLUMN)
        )
        return (
            width is not None
            and reach < width.coefficient
            and view.shape[OUTER] * view.shape[ROW] == tokens
            and (view.strides[ROW] == width or view.shape[ROW] == ONE)
            and (view.strides[OUTER] == width * view.shape[ROW] or view.shape[OUTER] == ONE)
        )

    numbers = {view.buffer for view in varying}
    if not varying or not all(map(holds_tokens, varying)) or numbers & {v.buffer for v in shared}:
        return None
    bias = workload.bias.buffer if isinstance(workload, Attention) and workload.bias else None
    return _Call(call, frozenset(n for n in numbers if n < len(call.args)), bias)


def _split_operands(workload: Workload) -> tuple[list[View], list[View]]:
    """The operands that differ from token to token, and the rest. Empty if kernels cannot skip."""
    if isinstance(workload, Attention):
        return [*workload.inputs[:3], *workload.outputs], [*workload.inputs[3:]]
    assert isinstance(workload, Gemm | Norm)
    sources = [source for tree in workload.trees for source in tree.sources]
    if product(workload.outputs[0].shape[:ROW]) != ONE or any(s.indices for s in sources):
        return [], []
    views = [source.view for source in sources]
    a, b = ([workload.a], [workload.b]) if isinstance(workload, Gemm) else ([], [])
    varying = [*a, *(v for v in views if v.strides[ROW] != ZERO), *workload.outputs]
    return varying, [*b, *(v for v in views if v.strides[ROW] == ZERO)]


@relax.expr_functor.mutator
class _Packer(relax.PyExprMutator):
    """Each old variable gets its unpacked value. Those that only the encoder reads then die."""

    def __init__(
        self, mod: tvm.IRModule, calls: Mapping[relax.Var, _Call], bias: relax.Var, most: int
    ) -> None:
        super().__init__(mod)
        self._mod, self._calls, self._bias, self._most = mod, calls, bias, most
        self._packed: dict[relax.Expr, relax.Var] = {}

    @functools.cached_property
    def _packing(self) -> Packing:
        return Packing(self.builder_, self.visit_expr(self._bias), self._most)

    def visit_var_binding_(self, binding: relax.VarBinding) -> None:
        var, value = binding.var, binding.value
        if var in self._calls:
            value = self._packed_call(self._calls[var])
        elif isinstance(value, relax.TupleGetItem) and value.tuple_value in self._calls:
            value = relax.TupleGetItem(self._packed[value.tuple_value], value.index)
        else:
            return super().visit_var_binding_(binding)
        self._packed[var] = self.builder_.emit(value)
        if isinstance(var.ty, relax.TensorType):
            unpacked = self._packing.unpack(self._packed[var])
            self.builder_.emit_normalized(relax.VarBinding(var, unpacked))

    def _packed_call(self, call: _Call) -> relax.Call:
        arguments = [self.visit_expr(argument) for argument in call.value.args]
        for number in call.token_arguments:
            if (old := call.value.args[number]) not in self._packed:
                self._packed[old] = self._packing.pack(arguments[number])
            arguments[number] = self._packed[old]
        if call.bias_argument is not None:
            arguments[call.bias_argument] = self._packing.bias
        name = self._mod.get_global_var(f"{call.value.op.name_hint}_packed")
        return relax.Call(name, [*arguments, self._packing.table])

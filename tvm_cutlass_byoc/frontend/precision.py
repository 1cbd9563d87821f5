"""A model in another floating-point type.

Inputs, weights and outputs take the new type, and so does what flows between them. Values that
need fp32's range or digits keep it until a matmul or attention reads them, or a norm has scaled
them: sums, powers, whatever is computed from integers, such as masks and position buckets, and
whatever the model's own code keeps in fp32. A quantized value takes the new type once it is scaled.
The weights and steps that `scales` finds stay in fp32 too, and only their result is rounded.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Set
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import ml_dtypes
import numpy as np
import tvm
from tvm import relax

from ..errors import CutlassError
from ..graph import BYTES, HALVES, Graph, Node, map_regions, ops, sizes
from ..passes.simplify.casts import unwidened
from ..passes.simplify.order import TIDY, rewrite_function
from ..workloads.dtypes import FLOAT8
from ..workloads.mask import MASKED, is_mask
from .scales import PRODUCTS, Scales

DTYPES = (*HALVES, "float32")
Cast = Callable[[np.ndarray, str], np.ndarray]

_NARROW_OPS = ("matmul", "nn.conv1d", "nn.conv2d", *ops.ATTENTIONS)
_TOWARDS_A_SCALE = (*PRODUCTS, "astype", "subtract", "multiply", *ops.VIEWS)
_WIDE_OPS = (*ops.REDUCTIONS, "exp", "log", "power", "square", "nn.log_softmax")
_FEW_TERMS = 32


def check_dtype(dtype: object) -> str:
    name = str(dtype).removeprefix("torch.")
    if name not in DTYPES:
        raise CutlassError(f"dtype is {dtype!r}. Pass one of {', '.join(DTYPES)}.")
    return name


def convert(
    mod: tvm.IRModule,
    params: dict[str, np.ndarray],
    dtype: str | None,
    wide_weights: Set[str] = frozenset(),
    cast: Cast = np.ndarray.astype,
) -> tuple[tvm.IRModule, dict[str, np.ndarray]]:
    """`mod["main"]` and its weights in `dtype`. With None, they stay as they are.

    A dense layer that reads one of `wide_weights` gives its result in fp32.
    """
    if dtype is None:
        return mod, params
    dtype = check_dtype(dtype)
    main = mod["main"]
    if dtype == "float32" and not any(_dtype_of(param) in HALVES for param in main.params):
        return mod, params

    # Norms and GELU must be recognised while their constants are exact: 1e-12 is 0 in fp16.
    flat = tvm.IRModule({"main": rewrite_function(main, merges=False)})
    flat = relax.transform.ToNonDataflow()(flat)
    source, scales = _with_filters_folded(flat["main"], params, dtype)
    dtypes = defaultdict(lambda: dtype, dict.fromkeys(scales, "float32"))
    main = _with_signature_in(source, dtypes, dtype)
    retyped = set(main.params) - set(source.params)

    def convert_graph(graph: Graph) -> None:
        exact = Scales(graph, params, dtype).find().steps if dtype in HALVES else set()
        _Converter(graph, dtype, retyped, wide_weights, params, exact).run()

    main = map_regions(main, convert_graph, skip=lambda _: False)
    result = mod.clone()
    result["main"] = relax.transform.ConvertToDataflow(1)(tvm.IRModule({"main": main}))["main"]
    # NumPy rounds to 16 bits in software, and lets other threads run meanwhile.
    with ThreadPoolExecutor() as threads:
        weights = threads.map(lambda x: _convert_weight(x, params[x], dtypes[x], cast=cast), params)
        return result, dict(zip(params, weights, strict=True))


def _with_filters_folded(
    function: relax.Function, params: Mapping[str, np.ndarray], dtype: str
) -> tuple[relax.Function, set[str]]:
    """The function with the folds that `dtype` needs, and the weights that stay in fp32."""
    names: set[str] = set()

    def fold(graph: Graph) -> None:
        scales = Scales(graph, params, dtype)
        scales.fold_filters()
        names.update(name for name in scales.find().weights if params[name].dtype != dtype)

    return map_regions(function, fold) if dtype in HALVES else function, names


def _with_signature_in(
    function: relax.Function, dtypes: Mapping[str, str], dtype: str
) -> relax.Function:
    """The function's body, between casts from each parameter's type in `dtypes` and to `dtype`."""
    params, before = [], []
    for old in function.params:
        if _dtype_of(old) in DTYPES and _dtype_of(old) != dtypes[old.name]:
            params.append(relax.Var(old.name, relax.TensorType(old.ty.shape, dtypes[old.name])))
            before.append(relax.VarBinding(old, relax.op.astype(params[-1], _dtype_of(old))))
        else:
            params.append(old)

    def cast(value: relax.Expr) -> relax.Expr:
        if isinstance(value.ty, relax.TupleType):
            # Each item of a tuple costs TVM time in proportion to the tuple's length.
            items = (relax.TupleGetItem(value, i) for i in range(len(value.ty.fields)))
            fields = getattr(bound.get(value, value), "fields", map(builder.normalize, items))
            return relax.Tuple(list(map(cast, fields)))
        return relax.op.astype(value, dtype) if _dtype_of(value) in DTYPES else value

    bound = {each.var: each.value for block in function.body.blocks for each in block.bindings}
    builder = relax.BlockBuilder()
    with builder.function("main", params, dict(function.attrs), pure=function.is_pure):
        for binding in before:
            builder.emit_normalized(relax.VarBinding(binding.var, builder.normalize(binding.value)))
        for block in function.body.blocks:
            for binding in block.bindings:
                builder.emit_normalized(binding)
        builder.emit_func_output(builder.emit(cast(function.body.body)))
    return builder.get()["main"]


@dataclass
class _Converter:
    graph: Graph
    dtype: str
    retyped: Set[relax.Var]  # The parameters that had another type.
    wide_weights: Set[str]
    params: Mapping[str, np.ndarray]
    exact: Set[Node]  # The steps that compute in fp32, on operands that are not rounded.
    from_data: set[Node] = field(default_factory=set)  # Computed from float inputs or weights.
    unscaled: set[Node] = field(default_factory=set)  # Such values in 8 bits, and their products.
    roundable: set[Node] = field(default_factory=set)  # Weights in fp32, and their foldings.
    unrounded: dict[Node, Node] = field(default_factory=dict)  # The fp32 value of an exact step.

    def run(self) -> None:
        graph = self.graph
        old_roots, self._users = graph.roots, graph.users()
        graph.apply((), self._convert)
        graph.roots = list(map(self._restore, graph.roots, old_roots))
        graph.apply(TIDY)

    def _convert(self, node: Node, args: list[Node]) -> Node:
        is_data = any(arg in self.from_data for arg in args)
        is_lookup = node.op == "take" and args[0].op == "const" and args[0].rank > 1
        if node.op in ("item", "tuple") or not any(map(_is_float, args)):
            result = self.graph.rebuild(node, args)
        elif ops.is_float_cast(node) and node.dtype in DTYPES and args[0].dtype in DTYPES:
            is_meant = is_data and self._is_own_cast(node) and not self._is_mask(args[0])
            dtype = self.dtype if node.dtype in HALVES else node.dtype
            result = self._cast(args[0], dtype) if is_meant else args[0]
        elif node.op == "call" or node.op.startswith("call_"):
            result = self.graph.rebuild(node, list(map(self._restore, args, node.args)))
        elif node in self.exact and not is_lookup:
            result = self._exactly(node, args, is_data)
        elif is_lookup or (is_data and self._can_narrow(node, args)):
            result = self._narrowed(node, args)
        elif is_data and self._is_branch(node):
            result = self._cast(self._rebuild_in("float32", node, args), self.dtype)
        else:
            result = self._rebuild_in("float32", node, args)
        if self._is_unscaled(node, args, is_data):
            if node.op == "multiply" and all(x.op != "multiply" for x in self._users[node]):
                result, is_data = self._cast(result, self.dtype), True
            else:
                self.unscaled.add(result)
        if self._is_roundable(node, args, is_data):
            self.roundable.add(result)
        elif _is_float(result) and (is_data or is_lookup or node.op == "leaf"):
            self.from_data.add(result)
        return result

    def _exactly(self, node: Node, args: list[Node], is_data: bool) -> Node:
        """An exact step. Any other op reads it in the type that it would have had."""
        wide = self._rebuild_in("float32", node, list(map(self._before_rounding, args)))
        if not (is_data and self._can_narrow(node, args)):
            return wide
        result = self._cast(wide, self.dtype)
        # A large tensor that had readers of both types would be stored in both.
        if node.is_fixed or not sizes.squeezed(node.shape) or self.exact >= set(self._users[node]):
            self.unrounded[result] = wide
        return result

    def _before_rounding(self, node: Node) -> Node:
        if node.op == "tuple":
            return self.graph.rebuild(node, list(map(self._before_rounding, node.args)))
        return self.unrounded.get(node, node)

    def _is_roundable(self, node: Node, args: list[Node], is_data: bool) -> bool:
        """A weight in fp32 is treated as a constant is, and rounded where it meets 16-bit data."""
        if is_data or not node.is_fixed or self.dtype not in HALVES:
            return False
        if node.op == "leaf":
            return node.dtype == "float32" and not is_mask(self.params[node.expr.name])
        # An epsilon may be too small for 16 bits, but the sum with it is computed in fp32.
        if node.op == "add" and node in self.exact:
            args = [arg for arg in args if not 0 < (arg.number or 0) < 1]
        return not self.roundable.isdisjoint(args) and self._can_narrow(node, args)

    def _is_unscaled(self, node: Node, args: list[Node], is_data: bool) -> bool:
        """Whether `node` quantizes data, or is a step from that towards its scale."""
        if node.op == "astype" and node.dtype in (*BYTES, *FLOAT8) and is_data:
            return True
        return node.op in _TOWARDS_A_SCALE and args[0] in self.unscaled

    def _narrowed(self, node: Node, args: list[Node]) -> Node:
        graph = self.graph
        if node.op == "matmul":
            operands = (self._cast(arg, self.dtype) for arg in args)
            is_wide = any(map(self._is_kept_wide, node.args))
            return graph.call(relax.op.matmul, *operands, out_dtype="float32" if is_wide else None)
        if node.op == "nn.attention_bias":
            # In fp16 a finite fill would no longer swallow the scores of a row that it hides.
            *tensors, bias = args
            bias = self._cast(bias, self.dtype if self._fits(bias) else "float32")
            return graph.rebuild(node, [*(self._cast(x, self.dtype) for x in tensors), bias])
        has_wide_rows = node.op in ops.NORMS and args[0].dtype == "float32"
        rounds_scalar = node.op in ops.ELEMENTWISE and any(map(self._is_inexact_scalar, args))
        if has_wide_rows or rounds_scalar:
            return self._cast(self._rebuild_in("float32", node, args), self.dtype)
        return self._rebuild_in(self.dtype, node, args)

    def _rebuild_in(self, dtype: str, node: Node, args: list[Node]) -> Node:
        args = [self._cast(arg, dtype) for arg in args]
        if node.op == "matmul":
            return self.graph.call(relax.op.matmul, *args)
        return self.graph.rebuild(node, args)

    def _is_branch(self, node: Node) -> bool:
        """Whether it sums a few terms, such as a token's experts, and is only added to a stream.

        In fp32 it would widen that stream for all later layers, as no chain of additions does.
        """
        count = node.op == "sum" and sizes.quotient(
            *(sizes.product(x.shape) for x in (*node.args, node))
        )
        if count not in range(1, _FEW_TERMS + 1):
            return False
        readers = self._users[node]
        while len(readers) == 1 and readers[0].op in ("reshape", "astype"):
            readers = self._users[readers[0]]
        return all(x.op == "add" and x.args[0].shape == x.args[1].shape for x in readers)

    def _is_kept_wide(self, operand: Node) -> bool:
        """Whether the model asks for fp32 in the product that reads this operand."""
        view, weight = ops.under(operand, *ops.VIEWS), ops.under(operand, "astype", *ops.VIEWS)
        is_widened = unwidened(view) is not None and self._is_own_cast(view)
        return is_widened or (weight.op == "leaf" and weight.expr.name in self.wide_weights)

    def _is_own_cast(self, cast: Node) -> bool:
        """The model's own casts say what it keeps in fp32. Those of the signature say nothing."""
        return cast.args[0].expr not in self.retyped

    def _is_inexact_scalar(self, node: Node) -> bool:
        number = node.number if node.dtype in DTYPES else None
        return number is not None and float(np.asarray(number).astype(self.dtype)) != number

    def _is_mask(self, node: Node) -> bool:
        """Whether `node` is a product with a fill or a choice of one, which 16 bits may lack."""
        source = ops.under(node, "broadcast_to", *ops.VIEWS)
        return any((arg.number or 0) <= MASKED for arg in source.args)

    def _can_narrow(self, node: Node, args: list[Node]) -> bool:
        if node.op in (*_NARROW_OPS, *ops.NORMS):
            return True
        is_square = node.op == "multiply" and args[0] is args[1]
        return node.op not in _WIDE_OPS and not is_square and all(map(self._fits, args))

    def _fits(self, node: Node) -> bool:
        if node.op == "tuple":
            return all(map(self._fits, node.args))
        if node.dtype not in DTYPES or node.dtype == self.dtype or node in self.roundable:
            return True
        constant = ops.under(node, "broadcast_to", *ops.VIEWS)
        if constant.op == "where":
            return all(map(self._fits, constant.args[1:]))
        if constant.op != "const":
            return False
        values = np.abs(constant.array.astype("float32"))
        largest, limits = values[np.isfinite(values)].max(initial=0), ml_dtypes.finfo(self.dtype)
        return largest == 0 or float(limits.tiny) <= largest <= float(limits.max)

    def _cast(self, node: Node, dtype: str) -> Node:
        graph = self.graph
        if node.op == "tuple":
            return graph.rebuild(node, [self._cast(arg, dtype) for arg in node.args])
        if node.dtype not in DTYPES or node.dtype == dtype:
            return node
        if dtype == "float32":
            return graph.cast(node, dtype)
        if node.op == "const":
            return graph.const(_convert_weight("A constant", node.array, dtype, True), dtype)
        if node.op in ("broadcast_to", *ops.VIEWS):
            return graph.rebuild(node, [self._cast(node.args[0], dtype), *node.args[1:]])
        if node.op == "where" and all(arg.op == "const" for arg in node.args[1:]):
            return graph.rebuild(node, [self._cast(arg, dtype) for arg in node.args])
        return graph.cast(node, dtype)

    def _restore(self, new: Node, old: Node) -> Node:
        """`new` in the type that code outside this region expects."""
        if new.op == "tuple":
            return self.graph.rebuild(new, list(map(self._restore, new.args, old.args)))
        return self.graph.cast(new, old.dtype) if new.is_tensor else new


def _is_float(node: Node) -> bool:
    if isinstance(node.expr.ty, relax.TupleType):
        return any(str(getattr(each, "dtype", "")) in DTYPES for each in node.expr.ty.fields)
    return node.dtype in DTYPES


def _dtype_of(value: relax.Expr) -> str | None:
    return str(value.ty.dtype) if isinstance(value.ty, relax.TensorType) else None


def _convert_weight(
    name: str, value: np.ndarray, dtype: str, may_mask: bool = False, cast: Cast = np.ndarray.astype
) -> np.ndarray:
    """A mask's fill may be raised to the lowest finite value. Nothing else is clamped."""
    if value.dtype.name not in DTYPES or value.dtype.name == dtype:
        return value
    limit = float(ml_dtypes.finfo(dtype).max)
    if value.size and not -limit <= float(value.min()) <= float(value.max()) <= limit:
        value = value.astype("float32")
        beyond = np.isfinite(value) & (np.abs(value) > limit)
        if (value[beyond] > 0).any() or (beyond.any() and not (may_mask or is_mask(value))):
            raise CutlassError(
                f"{name} holds {value[beyond].max():g}, which is beyond the range of {dtype}. "
                'Use dtype="bfloat16" or dtype="float32".'
            )
        value = np.where(beyond, np.float32(-limit), value)
    return cast(value, dtype)

"""One of Dynamo's graphs as a module with weights of its own, imported and compiled."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import fx
from torch._subclasses import FakeTensorMode
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import _pytree as pytree

from ..errors import CutlassError
from ..frontend.builder.inputs import InputSpec, declare
from ..frontend.torch import import_call
from ..frontend.torch.calls import ModuleCall, dtype_name
from ..runtime.buckets import batch_bucket
from .builds import cached_model
from .watching import WeightWatch

_LEAST_HIGH = 32  # A dynamic size is built for at least this, where the model allows it.


class Declined(Exception):
    """Why PyTorch must run a graph."""

    def __init__(self, reason: str, is_an_op: bool = False) -> None:
        super().__init__(reason)
        self.is_an_op = is_an_op  # Then the graph's other ops may still compile.


def example_of(node: Any) -> Any:
    """A tensor with no data, a symbolic size, or a number."""
    return node.meta.get("example_value") if isinstance(node, fx.Node) else node


class GraphSignature:
    """What each argument of a graph is: a weight, an input, an input's size, or a fixed number."""

    def __init__(self, graph: fx.GraphModule) -> None:
        self.graph = graph
        self.nodes = graph.graph.find_nodes(op="placeholder")
        tensors = [n for n, node in enumerate(self.nodes) if _is_tensor(node)]
        self.weight_places = [n for n in tensors if _is_weight(self.nodes[n])]
        self.input_places = [n for n in tensors if n not in self.weight_places]
        # Where each dynamic size can be read: an input's place, and an axis.
        self.dimensions: dict[sympy.Expr, tuple[int, int]] = {}
        for place in self.input_places:
            for axis, size in enumerate(example_of(self.nodes[place]).shape):
                if not (expression := _expression(size)).is_number:
                    self.dimensions.setdefault(expression, (place, axis))
        self.number_places = [
            n
            for n, node in enumerate(self.nodes)
            if n not in tensors and self.dimension_of(example_of(node)) is None
        ]

    def dimension_of(self, size: Any) -> tuple[int, int] | None:
        return self.dimensions.get(size.node.expr) if isinstance(size, torch.SymInt) else None

    def weights(self, args: Sequence[Any]) -> list[torch.Tensor]:
        return [args[place] for place in self.weight_places]

    def inputs(self, args: Sequence[Any]) -> list[torch.Tensor]:
        return [args[place] for place in self.input_places]

    def numbers(self, args: Sequence[Any]) -> list[Any]:
        values = (args[place] for place in self.number_places)
        return [value.item() if torch.is_tensor(value) else value for value in values]

    def sizes(self, args: Sequence[Any]) -> dict[sympy.Expr, int]:
        return {size: args[place].shape[axis] for size, (place, axis) in self.dimensions.items()}


class Build:
    """For one set of weights and numbers, and for dynamic sizes up to `highs`."""

    def __init__(
        self,
        signature: GraphSignature,
        args: Sequence[Any],
        gpu: int,
        options: Mapping[str, Any],
        earlier_highs: Mapping[sympy.Expr, int],
    ) -> None:
        self._signature = signature
        self.weights, self.numbers = signature.weights(args), signature.numbers(args)
        returned = signature.graph.graph.output_node().args[0]
        results, self._structure = pytree.tree_flatten(returned, lambda x: isinstance(x, fx.Node))
        self._results = list(map(example_of, results))
        # Each output keeps the order of its axes in memory, which later code may rely on.
        self._orders = _orders_of_outputs(signature, args)
        sizes = signature.sizes(args)
        for size in self._results:
            if isinstance(size, torch.SymInt) and not size.node.expr.free_symbols <= sizes.keys():
                raise Declined(f"it returns the size {size}, which no input has")
        module = _Standalone(signature, args, self._orders)
        # Room to grow saves builds, but may reach sizes at which the model's own code differs.
        for growth in (4, 0):
            self.highs = {
                size: max(_high(signature, size, now, growth), earlier_highs.get(size, 0))
                for size, now in sizes.items()
            }
            try:
                imported = import_call(module.call(args, self.highs), None, trusts_size_one=True)
                break
            except CutlassError as error:
                if not (growth and sizes):
                    raise Declined(str(error).partition("\n")[0], is_an_op=True) from None
        try:
            self._model = cached_model(*imported, gpu, options)
        except CutlassError as error:
            raise Declined(str(error)) from None
        self._watch = WeightWatch(self.weights)

    def takes(self, args: Sequence[Any]) -> bool:
        signature = self._signature
        return (
            all(args[n] is self.weights[0] for n in signature.weight_places[:1])
            and signature.numbers(args) == self.numbers
            and all(2 <= now <= self.highs[size] for size, now in signature.sizes(args).items())
        )

    def is_stale(self, args: Sequence[Any]) -> bool:
        are_same = all(map(operator.is_, self._signature.weights(args), self.weights))
        return not are_same or self._watch.has_changed()

    def run(self, args: Sequence[Any]) -> Any:
        tensors = zip(self._model(*self._signature.inputs(args)), self._orders, strict=True)
        outputs = (y.permute(_inverse(order)) if order else y for y, order in tensors)
        results = [
            next(outputs)
            if torch.is_tensor(result)
            else int(result.node.expr.subs(self._signature.sizes(args)))
            if isinstance(result, torch.SymInt)
            else result
            for result in self._results
        ]
        return pytree.tree_unflatten(results, self._structure)


class _Standalone(torch.nn.Module):
    """The graph on the CPU, with only its inputs for arguments and only tensors for results."""

    def __init__(
        self, signature: GraphSignature, args: Sequence[Any], orders: Sequence[Sequence[int]]
    ) -> None:
        super().__init__()
        self._signature, self._orders = signature, orders
        self._numbers = dict(zip(signature.number_places, signature.numbers(args), strict=True))
        self.graph = _on_the_cpu(signature)
        for place in signature.weight_places:
            tensor = args[place].detach().to("cpu", copy=True)
            if isinstance(args[place], torch.nn.Parameter):
                self.register_parameter(f"weight{place}", torch.nn.Parameter(tensor, False))
            else:
                self.register_buffer(f"weight{place}", tensor)

    def forward(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        signature = self._signature
        args = dict(zip(signature.input_places, inputs, strict=True)) | self._numbers
        args |= {place: getattr(self, f"weight{place}") for place in signature.weight_places}
        for place, node in enumerate(signature.nodes):
            if found := signature.dimension_of(example_of(node)):
                args[place] = args[found[0]].shape[found[1]]
        results = pytree.tree_leaves(self.graph(*(args[place] for place in sorted(args))))
        pairs = zip(filter(torch.is_tensor, results), self._orders, strict=True)
        return [y.permute(order) if order else y for y, order in pairs]

    def call(self, args: Sequence[Any], highs: Mapping[sympy.Expr, int]) -> ModuleCall:
        signature, specs = self._signature, []
        # Dynamo's own names for sizes differ from run to run, and would spoil the cache.
        names = {size: f"size{number}" for number, size in enumerate(signature.dimensions)}
        for number, place in enumerate(signature.input_places):
            sizes = map(_expression, example_of(signature.nodes[place]).shape)
            dims = [names.get(size) or int(size) for size in sizes]
            specs.append(InputSpec(f"input{number}", dtype_name(args[place].dtype), dims))
        # Dynamo traces again for a size of 0 or 1.
        ranges: dict[Any, Any] = {names[size]: (2, high) for size, high in highs.items()}
        inputs = declare(specs, {s.name: list(map(ranges.get, s.dims or ())) for s in specs})
        examples = [tensor.detach().cpu() for tensor in signature.inputs(args)]
        return ModuleCall(self, inputs, examples, lambda tensors: (tuple(tensors), {}))


def _is_tensor(node: fx.Node) -> bool:
    """Dynamo passes a Python float as a tensor, and at once takes it out again."""
    example = example_of(node)
    is_number = node.users and all(user.target == "item" for user in node.users)
    return torch.is_tensor(example) and not (is_number and example.is_cpu and not example.ndim)


def _is_weight(node: fx.Node) -> bool:
    example = example_of(node)
    is_static = node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
    has_fixed_shape = all(_expression(size).is_number for size in example.shape)
    return has_fixed_shape and (isinstance(example, torch.nn.Parameter) or bool(is_static))


def _expression(size: Any) -> sympy.Expr:
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)


def _high(signature: GraphSignature, size: sympy.Expr, now: int, growth: int) -> int:
    place, axis = signature.dimensions[size]
    environment = example_of(signature.nodes[place]).shape[axis].node.shape_env
    wanted = max(growth * batch_bucket(now), _LEAST_HIGH) if growth else now
    return max(int(min(environment.bound_sympy(size).upper, wanted)), now)


def _inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def _orders_of_outputs(signature: GraphSignature, args: Sequence[Any]) -> list[tuple[int, ...]]:
    """Empty for a contiguous one. Raises Declined if the graph does more than give new tensors."""
    tensors = [*signature.inputs(args), *signature.weights(args)]
    device = tensors[0].device
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        raise Declined("it needs gradients, as it was not called under torch.no_grad()")
    if torch.is_autocast_enabled(device.type):
        raise Declined("it runs under autocast, where model.half() would compile")
    numbers = dict(zip(signature.number_places, signature.numbers(args), strict=True))
    try:
        with torch.inference_mode(False), torch.no_grad(), FakeTensorMode():
            fakes = [numbers.get(place, _fake(arg)) for place, arg in enumerate(args)]
            returned = _with_plain_numbers(signature)(*fakes)
    except Exception as error:  # Such as a size that depends on the data.
        raise Declined(str(error).partition("\n")[0], is_an_op=True) from None
    given, outputs = (
        list(filter(torch.is_tensor, pytree.tree_leaves(x))) for x in (fakes, returned)
    )
    storages = {StorageWeakRef(tensor.untyped_storage()) for tensor in given}
    if any(tensor._version for tensor in given):
        raise Declined("it changes one of its arguments")
    if any(StorageWeakRef(output.untyped_storage()) in storages for output in outputs):
        raise Declined("it returns a view of one of its arguments")
    if any(output.device != device for output in outputs):
        raise Declined("its outputs are not on the device of its inputs")
    return [() if y.is_contiguous() else y.dim_order() for y in outputs]


def _fake(arg: Any) -> Any:
    if not torch.is_tensor(arg):
        return arg
    return torch.empty_strided(arg.shape, arg.stride(), dtype=arg.dtype, device=arg.device)


def _with_plain_numbers(signature: GraphSignature) -> fx.GraphModule:
    """A copy of the graph that takes each fixed number as it is, and not as a tensor."""
    graph = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    graph.output(graph.graph_copy(signature.graph.graph, copies))
    for place in signature.number_places:
        if torch.is_tensor(example_of(node := signature.nodes[place])):
            for item in list(copies[node].users):
                item.replace_all_uses_with(copies[node])
                graph.erase_node(item)
    return fx.GraphModule(signature.graph, graph)


def _on_the_cpu(signature: GraphSignature) -> fx.GraphModule:
    def moved(value: Any) -> Any:
        is_a_gpu = isinstance(value, torch.device | str) and str(value).startswith("cuda")
        return torch.device("cpu") if is_a_gpu else value

    module = _with_plain_numbers(signature)
    for node in module.graph.nodes:
        node.args, node.kwargs = fx.node.map_aggregate((node.args, node.kwargs), moved)
    module.recompile()
    return module

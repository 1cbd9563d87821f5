"""Follows the hidden positions of an encoder's results, to find what reads them.

A tensor's *taint* is true wherever its value comes from a hidden position. It passes through views
and through ops that work within a token, and a mask clears it:

    (y * mask).sum(1)        reads no hidden position
    y[:, 0] @ w              reads one where mask[:, 0] is false
    y.mean(1)                reads every one

Any other op is a reader. Whether a reader meets a taint is computed at each call, from the inputs.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from tvm.relax import op

from ...graph import Extents, Node, ops, sizes
from ..simplify import masks
from ..simplify.broadcasts import compact
from ..simplify.order import TIDY
from .encoder import Encoder, origin
from .packing import hidden_tokens

_REDUCTIONS = (*ops.REDUCTIONS, "max", "min", "argmax", "argmin")
# Each works along the axes of its attribute `axis` alone.
_ALONG_AXES = (*_REDUCTIONS, "nn.softmax", "nn.log_softmax", "concat", "split", "take", "flip")


@dataclass(frozen=True)
class _Taint:
    places: Node  # It has the tensor's shape, and is mostly a broadcast.
    has_every_token: bool = True  # No tokens have been picked out of the tensor.


class HiddenReads:
    def __init__(self, encoder: Encoder) -> None:
        self._encoder, graph = encoder, encoder.graph
        self._graph, self._hidden = graph, hidden_tokens(graph, encoder.bias)
        self._tokens = sizes.product(self._hidden.shape)
        self._taints: dict[Node, _Taint] = {}
        self._follows: set[Node] = set()  # All that the encoder's results reach.
        self._reads: dict[Node, None] = {}
        self.reader_of_all: Node | None = None
        # Where a product with a mask must be set to zero, since the other factor may be NaN.
        self.zero_products: dict[Node, Node] = {}
        self.zero_outputs: dict[Node, Node] = {}
        with graph.under_rules(TIDY):
            for node in graph.nodes():
                if origin(node) in encoder.calls or not self._follows.isdisjoint(node.args):
                    self._follows.add(node)
                    if taint := self._follow(node):
                        self._taints[node] = taint
            self._return([each for each in _fields(graph.roots) if each in self._taints])

    def needs_all(self) -> Node | None:
        """One float32, which is 1 in a call that reads a hidden token. None if no call does."""
        return self._graph.combine(op.maximum, map(self._any, self._reads)) if self._reads else None

    def _return(self, outputs: Sequence[Node]) -> None:
        """A token output has zeros at its hidden positions. Any other is a reader."""
        for output in outputs:
            if not self._taints[output].has_every_token:
                self._read(output, [output])
        for output in (each for each in outputs if self._taints[each].has_every_token):
            if self._reads or not self._is_unpacked(output):
                self.zero_outputs[output] = self._small(output)

    def _follow(self, node: Node) -> _Taint | None:
        graph, tainted = self._graph, [each for each in _fields(node.args) if each in self._taints]
        if origin(node).op == "kernel":
            return self._after_call(node)
        if not tainted or node.op == "tuple":
            return None
        first = self._taints[tainted[0]]
        if node.op in ops.ELEMENTWISE:
            return self._joined(node, [self._masked(node, arg) for arg in tainted])
        if node.op in (*ops.VIEWS, "broadcast_to"):
            return replace(first, places=graph.rebuild(node, [first.places, *node.args[1:]]))
        if node.op == "item":
            return replace(first, places=graph.broadcast(self._small(tainted[0]), node.shape))
        if (axes := _axes(node)) and all(self._is_constant(each, axes) for each in tainted):
            if node.op == "split":  # Each item takes its own shape.
                return first
            if node.op != "take" or (tainted == [node.args[0]] and node.args[1].rank <= 1):
                return self._joined(node, [self._without(node, each, axes) for each in tainted])
        if _is_selection(node) and self._follows.isdisjoint(node.args[1:]):
            return _Taint(self._selected(node, axes), has_every_token=False)
        self._read(node, tainted)
        return None

    def _after_call(self, node: Node) -> _Taint | None:
        graph, encoder, call = self._graph, self._encoder, origin(node)
        by_token = encoder.calls.get(call) or encoder.token_arguments(call)
        rows = [graph.reshape(self._hidden, (self._tokens, 1))] * (call in encoder.calls)
        for number, arg in enumerate(call.args):
            if arg not in self._taints or (number in by_token and call in encoder.calls):
                continue
            own = self._by_token(arg)
            if own and number in by_token:
                rows.append(own)
            elif own and (positions := encoder.positions_read(call, number)):
                own = graph.reshape(own, self._hidden.shape)
                self._reads[graph.slice(own, 1, positions.start, positions.stop)] = None
            else:
                self._read(call, [arg])
        width = sizes.quotient(sizes.product(node.shape), self._tokens)
        if not (rows and node.is_tensor and width):
            return None
        places = graph.broadcast(self._either(rows), (self._tokens, width))
        return _Taint(graph.reshape(places, node.shape))

    def _by_token(self, node: Node) -> Node | None:
        """The taint as [token, 1], if `node` is one run of elements for each token."""
        graph, taint = self._graph, self._taints[node]
        width = sizes.quotient(sizes.product(node.shape), self._tokens)
        if not (width and taint.has_every_token):
            return None
        small = compact(graph, graph.reshape(taint.places, (self._tokens, width)))
        return small if small.shape == (self._tokens, 1) else None

    def _masked(self, node: Node, arg: Node) -> _Taint | None:
        """The taint of an operand, less the places where a mask stops it."""
        graph, taint, small = self._graph, self._taints[arg], self._small(arg)
        if node.op == "multiply":
            mask, is_negated = node.args[node.args[0] is arg], False
        elif node.op == "where" and node.args[1] is not node.args[2]:
            mask, is_negated = node.args[0], node.args[2] is arg
        else:
            return replace(taint, places=small)
        mask = compact(graph, mask)
        is_by_token = mask.rank and sizes.broadcast(mask.shape, small.shape) == small.shape
        if mask in self._follows or not is_by_token:
            return replace(taint, places=small)
        test = op.equal if is_negated else op.not_equal
        passes = graph.call(test, mask, graph.const(0, mask.dtype))
        if node.op == "multiply" and not self._is_unpacked(arg):
            stops = masks.negate(graph, passes)
            self.zero_products[node] = graph.call(op.logical_and, small, stops)
        if self._is_hidden(small) and self._implies_kept(mask, is_negated, small.shape):
            return None
        return replace(taint, places=graph.call(op.logical_and, small, passes))

    def _implies_kept(self, mask: Node, is_negated: bool, shape: Extents) -> bool:
        """Whether a mask passes only kept tokens. If so, no call needs to test that."""
        choice = masks.as_choice(self._graph, self._encoder.bias)
        if not choice or sizes.pad(mask.shape, len(shape)) != shape:
            return False
        pending = [(mask, is_negated)]
        source = masks.before_truth(choice[0])
        while pending:
            node, is_zero = pending.pop()
            if sizes.product(node.shape) != self._tokens:
                continue
            if node is source and not is_zero:
                return True
            if node.op in ("reshape", "logical_not") or (node.op == "astype" and not is_zero):
                pending.append((node.args[0], is_zero ^ (node.op == "logical_not")))
            elif node.op in ("equal", "not_equal") and node.args[1].number == 0:
                pending.append((node.args[0], is_zero ^ (node.op == "equal")))
            elif node.op in ("multiply", "logical_and") and not is_zero:
                pending += ((arg, False) for arg in set(node.args))
        return False

    def _joined(self, node: Node, operands: Iterable[_Taint | None]) -> _Taint | None:
        """A picked token that meets all the others is read, as in `y - y[:, :1]`."""
        if not (taints := [each for each in operands if each]):
            return None
        has_every_token = any(each.has_every_token for each in taints)
        for picked in (each for each in taints if each.has_every_token != has_every_token):
            self._reads[picked.places] = None
        places = self._either(t.places for t in taints if t.has_every_token == has_every_token)
        return _Taint(self._graph.broadcast(places, node.shape), has_every_token)

    def _without(self, node: Node, arg: Node, axes: Sequence[int]) -> _Taint:
        """The taint of an operand, less the axes that `node` drops."""
        small = self._small(arg)
        dropped = axes if node.rank != arg.rank else ()
        kept = (size for axis, size in enumerate(small.shape) if axis not in dropped)
        return replace(self._taints[arg], places=self._graph.reshape(small, tuple(kept)))

    def _selected(self, node: Node, axes: Sequence[int]) -> Node:
        """The node's selection applied to the taint, which is not expanded for that."""
        graph, (source, *rest) = self._graph, node.args
        rows = self._by_token(source) if node.op == "take" and axes == [0] else None
        per_token = sizes.quotient(source.shape[0], self._tokens)
        if rows and isinstance(per_token, int):  # The frontends gather from a flattened tensor.
            indices = graph.call(op.floor_divide, rest[0], graph.const(per_token, rest[0].dtype))
            rows = graph.reshape(rows, (self._tokens, *[1] * (source.rank - 1)))
            return graph.broadcast(graph.rebuild(node, [rows, indices]), node.shape)
        small = self._small(source)
        shape = (source.shape[a] if a in axes else n for a, n in enumerate(small.shape))
        picked = graph.rebuild(node, [graph.broadcast(small, tuple(shape)), *rest])
        return graph.broadcast(picked, node.shape)

    def _read(self, reader: Node, operands: Iterable[Node]) -> None:
        for small in map(self._small, operands):
            self._reads[small] = None
            if self._is_hidden(small):
                self.reader_of_all = self.reader_of_all or reader

    def _any(self, places: Node) -> Node:
        graph = self._graph
        flat = graph.reshape(places, (1, sizes.product(places.shape)))
        return graph.call(op.max, graph.cast(flat, "float32"), -1)

    def _small(self, node: Node) -> Node:
        """The taint with as many axes as the tensor, and ones where it repeats."""
        places = self._taints[node].places
        small = compact(self._graph, places)
        return self._graph.reshape(small, sizes.pad(small.shape, places.rank))

    def _is_constant(self, node: Node, axes: Sequence[int]) -> bool:
        shape = self._small(node).shape
        return all(axis < len(shape) and shape[axis] == 1 for axis in axes)

    def _is_hidden(self, small: Node) -> bool:
        return ops.under(small, "reshape") is self._hidden

    def _is_unpacked(self, node: Node) -> bool:
        """Whether it comes straight from the encoder, with zeros for what was not computed."""
        return origin(ops.under(node, "astype", *ops.VIEWS)) in self._encoder.calls

    def _either(self, places: Iterable[Node]) -> Node:
        return self._graph.combine(op.logical_or, dict.fromkeys(places))


def _fields(nodes: Iterable[Node]) -> list[Node]:
    return [
        each for node in nodes for each in (_fields(node.args) if node.op == "tuple" else [node])
    ]


def _is_selection(node: Node) -> bool:
    is_take = node.op == "take" and node.args[1].is_tensor and node.attrs.mode != "nan"
    return is_take or node.op in ("strided_slice", "flip")


def _axes(node: Node) -> list[int]:
    """The axes of its first operand that an op works along. Empty for an unknown op."""
    rank = _fields(node.args)[0].rank
    if node.op == "strided_slice":
        return [axis.number % rank for axis in node.args[1].args]
    if node.op not in _ALONG_AXES:
        return []
    axes = range(rank) if node.attrs.axis is None else node.attrs.axis
    return [int(axis) % rank for axis in (axes if isinstance(axes, Iterable) else [axes])]

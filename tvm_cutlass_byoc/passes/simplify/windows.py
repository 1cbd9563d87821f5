"""A convolution or a pool in any layout, read with its channels last for the passes."""

from dataclasses import astuple, dataclass
from typing import Any, Self

from tvm import relax

from ...graph import Graph, Node, ops, rule, sizes
from ...workloads import Sliding

_LONGEST_EPILOGUE = 8


@dataclass(frozen=True)
class Convolution:
    image: Node  # [batch, *sides, channels]
    filters: Node  # [outputs, *window, the channels of a group]
    windows: tuple[Sliding, ...]
    groups: int
    dtype: str

    @classmethod
    def of(cls, graph: Graph, node: Node) -> Self | None:
        """None if a layout is tiled, a filter's size is dynamic or zero, or a padding negative."""
        attrs, sides = node.attrs, ops.SIDES.get(node.rank, "")
        image = channels_last(graph, node.args[0], attrs.data_layout)
        filters = _rearranged(graph, node.args[1], attrs.kernel_layout, f"O{sides}I")
        if image is None or filters is None or attrs.out_layout != attrs.data_layout:
            return None
        is_static = all(isinstance(size, int) and size for size in filters.shape)
        if not is_static or min(map(int, attrs.padding)) < 0:
            return None
        return cls(image, filters, windows_of(node, filters.shape[1:-1]), attrs.groups, node.dtype)

    @property
    def outputs(self) -> int:
        return sizes.parts(self.filters.shape[0])[0]

    @property
    def channels(self) -> int:
        return sizes.parts(self.filters.shape[-1])[0]

    def build(self, graph: Graph) -> Node:
        """The result, with its channels last."""
        sides = ops.SIDES[self.image.rank]
        is_depthwise = self.channels == 1 and self.outputs == self.groups > 1
        layout = f"{sides}OI" if is_depthwise else f"O{sides}I"
        return graph.call(
            getattr(relax.op.nn, f"conv{len(sides)}d"),
            self.image,
            _rearranged(graph, self.filters, f"O{sides}I", layout),
            groups=self.groups,
            data_layout=f"N{sides}C",
            kernel_layout=layout,
            out_dtype=None if self.dtype == self.image.dtype else self.dtype,
            **settings_of(self.windows),
        )


def windows_of(node: Node, window: Any) -> tuple[Sliding, ...]:
    attrs, rank = node.attrs, len(window)
    columns = window, attrs.strides, attrs.padding[:rank], attrs.padding[rank:], attrs.dilation
    return tuple(Sliding(*map(int, row)) for row in zip(*columns, strict=True))


def settings_of(windows: tuple[Sliding, ...]) -> dict[str, Any]:
    _, strides, before, after, dilation = zip(*map(astuple, windows), strict=True)
    return {"strides": strides, "padding": before + after, "dilation": dilation}


def channels_last(graph: Graph, image: Node, layout: str) -> Node | None:
    return _rearranged(graph, image, layout, f"N{ops.SIDES.get(image.rank, '')}C")


def in_place_of(graph: Graph, node: Node, image: Node) -> Node:
    """An image whose channels are last, in the layout and the shape of `node`."""
    given, wanted = f"N{ops.SIDES[node.rank]}C", node.attrs.out_layout
    image = graph.reshape(image, tuple(node.shape[wanted.index(axis)] for axis in given))
    return graph.permute(image, list(map(given.index, wanted)))


def padded(graph: Graph, x: Node, widths: dict[int, tuple[int, int]]) -> Node:
    """With zeros before and after some axes."""
    flat = [width for axis in range(x.rank) for width in widths.get(axis, (0, 0))]
    return graph.call(relax.op.nn.pad, x, pad_width=flat) if any(flat) else x


@rule(*ops.ELEMENTWISE)
def join_epilogue(graph: Graph, node: Node) -> Node | None:
    """relu(reshape(conv2d(x, w)))  ->  reshape(relu(conv2d(x, w))), where channels stay whole"""

    def is_reshaped(x: Node) -> bool:
        is_whole = x.op == "reshape" and x.shape == node.shape
        return is_whole and x.args[0].shape[-1:] == x.shape[-1:] and _is_epilogue(x.args[0])

    def moved(x: Node, shape: sizes.Extents) -> Node | None:
        if not sizes.squeezed(x.shape[:-1]):
            return graph.reshape(x, x.shape[-1:])
        is_by_pixel = sizes.pad(x.shape, node.rank)[:-1] == node.shape[:-1]
        return graph.reshape(x, (*shape[:-1], x.shape[-1])) if is_by_pixel else None

    reshape = next(filter(is_reshaped, node.args), None)
    args = [moved(x, reshape.args[0].shape) for x in node.args] if reshape else [None]
    if None in args:
        return None
    return graph.reshape(graph.rebuild(node, list(filter(None, args))), node.shape)


def _is_epilogue(node: Node, steps: int = _LONGEST_EPILOGUE) -> bool:
    follows = steps > 0 and node.op in ops.ELEMENTWISE
    is_product = node.op in (*ops.SLIDING_OPS, "matmul")
    return is_product or (follows and any(_is_epilogue(x, steps - 1) for x in node.args))


def _rearranged(graph: Graph, x: Node, given: str, wanted: str) -> Node | None:
    is_known = sorted(given) == sorted(wanted)
    return graph.permute(x, list(map(given.index, wanted))) if is_known else None

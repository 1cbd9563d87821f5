"""The rows of the ONNX table for convolutions, pools, resizing and the norms of images."""

from collections.abc import Sequence

from ..tracing import layers, layout, windows
from ..tracing.dimensions import is_static, plain
from ..tracing.source import Converter, SourceOp, ignoring_node
from ..tracing.values import Value
from . import resizing


def _auto_pad(node: SourceOp) -> bytes:
    return node.attrs.one_of("auto_pad", b"NOTSET", b"", b"VALID", b"SAME_UPPER", b"SAME_LOWER")


def _windows(node: SourceOp, x: Value, sizes: Sequence[int]) -> list[windows.Window]:
    get, rank = node.attrs.get, len(x.shape) - 2
    pads, ones, mode = get("pads", [0] * 2 * rank), [1] * rank, _auto_pad(node)
    pads = [0] * 2 * rank if mode == b"VALID" else pads
    columns = get("strides", ones), pads[:rank], pads[rank:], get("dilations", ones)
    kernel = windows.sliding(sizes, *columns)
    if mode.startswith(b"SAME"):
        pairs = zip(kernel, x.shape[2:], strict=True)
        return [window.keeping(length, mode == b"SAME_UPPER") for window, length in pairs]
    return kernel


def filter_windows(node: SourceOp, x: Value, weight: Value) -> list[windows.Window]:
    node.attrs.one_of("kernel_shape", list(weight.shape[2:]))
    return _windows(node, x, weight.shape[2:])


def _conv(node: SourceOp, x: Value, weight: Value, bias: Value | None = None) -> Value:
    kernel = filter_windows(node, x, weight)
    return windows.convolution(x, weight, bias, kernel, node.attrs.get("group", 1))


def _conv_transpose(node: SourceOp, x: Value, weight: Value, bias: Value | None = None) -> Value:
    get, mode, rank = node.attrs.get, _auto_pad(node), len(x.shape) - 2
    extras, counts = get("output_padding", [0] * rank), get("output_shape", [None] * rank)[-rank:]
    kernel = []
    for window, length, extra, count in zip(
        filter_windows(node, x, weight), x.shape[2:], extras, counts, strict=True
    ):
        if count or mode.startswith(b"SAME"):
            total = window.span + extra - window.stride
            total = plain(total + length * window.stride - count) if count else max(total, 0)
            if not is_static(total):
                raise ValueError("with an output_shape, its input's size must be static")
            before = max(total + int(mode != b"SAME_UPPER"), 0) // 2
            window = window._replace(before=before, after=total - before)
        kernel.append(window)
    kernel = windows.transposed_windows(kernel, extras)
    return windows.transposed_convolution(x, weight, bias, kernel, get("group", 1))


def _rounds_up(node: SourceOp) -> bool:
    """SAME padding leaves no partial window."""
    return bool(node.attrs.get("ceil_mode")) and not _auto_pad(node).startswith(b"SAME")


def _max_pool(node: SourceOp, x: Value) -> Value:
    kernel = _windows(node, x, node.attrs["kernel_shape"])
    return windows.max_pool(x, kernel, _rounds_up(node))


def _average_pool(node: SourceOp, x: Value) -> Value:
    flags = _rounds_up(node), bool(node.attrs.get("count_include_pad"))
    return windows.average_pool(x, _windows(node, x, node.attrs["kernel_shape"]), *flags)


def _group_norm(node: SourceOp, x: Value, gain: Value, bias: Value) -> Value:
    groups = node.attrs.get("num_groups", x.shape[1])
    if gain.shape != x.shape[1:2]:  # Until opset 21, they had a value for each group.
        gain, bias = (layout.repeat(v, x.shape[1] // groups, 0) for v in (gain, bias))
    return layers.group_norm(x, groups, gain, bias, node.attrs.get("epsilon", 1e-5))


CONVERTERS: dict[str, Converter] = {
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "MaxPool": _max_pool,
    "AveragePool": _average_pool,
    "GlobalMaxPool": ignoring_node(windows.global_pool, "max"),
    "GlobalAveragePool": ignoring_node(windows.global_pool, "mean"),
    **dict.fromkeys(("InstanceNormalization", "GroupNormalization"), _group_norm),
    "Resize": resizing.resize,
}

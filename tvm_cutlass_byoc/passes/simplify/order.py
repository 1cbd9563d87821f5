"""The rewrites, in order."""

import tvm
from tvm import relax

from ...graph import Graph, map_functions, map_regions, ops
from ..fuse import merging
from . import (
    activations,
    attention,
    broadcasts,
    casts,
    constants,
    indexing,
    layouts,
    linear,
    norms,
    patches,
    phases,
    views,
    volumes,
    windows,
)

# In force during every pass, so that the others see few spellings and need not clean up.
TIDY = (*constants.RULES, *broadcasts.RULES, *views.RULES, *indexing.RULES, casts.simplify_cast)


def tidy(graph: Graph) -> None:
    """Fold constants, shorten views and sink broadcasts. First, as it makes user counts true.

    before: broadcast_to(mask[arange(b)[:, None, None, None], arange(s)], [b, 1, s, s]) & True
    after:  broadcast_to(reshape(mask, [b, 1, 1, s]), [b, 1, s, s])
    """
    graph.apply(TIDY)


def name_functions(graph: Graph) -> None:
    """Put GELU, SiLU and norms back together, and make patch convolutions linear layers.

    before: x * 0.5 * (1 + erf(x / 1.414)); (x - mean(x)) / sqrt(variance(x) + eps) * g + b
    after:  gelu(x); layer_norm(x, g, b)
    """
    graph.apply((*TIDY, *activations.RULES, *norms.RULES, *patches.RULES))


def name_convolutions(graph: Graph) -> None:
    """Make transposed, upsampled and 3-D convolutions plain ones. Their results have their channels
    last under a permute, which the next pass must find before any tidying moves it.

    before: conv2d(upsample(x), w); conv3d(x, w)
    after:  permute(depth_to_space(conv2d(permute(x), phases of w))); permute(conv2d(planes, w))
    """
    graph.apply((phases.split_into_phases, *volumes.RULES))


def move_channels_last(graph: Graph) -> None:
    """Give convolutions and pools their channels last. Norms over those then have a name too.

    before: conv2d(relu(conv2d(x, w)), v)
    after:  permute(conv2d(relu(conv2d(permute(x), permute(w))), permute(v)))
    """
    if any(node.op in ops.SLIDING_OPS for node in graph.nodes()):
        layouts.move_channels_last(graph)
        graph.apply((*TIDY, *norms.RULES))
        graph.apply((*TIDY, windows.join_epilogue))


def drop_casts(graph: Graph) -> None:
    """Remove fp32 casts round the ops just named. A gain applied after a cast can then join.

    before: half(rms_norm(float(x), 1)) * g
    after:  rms_norm(x, g)
    """
    graph.apply((*TIDY, *casts.RULES, norms.absorb_gain_and_shift))


def fuse_attention(graph: Graph) -> None:
    """Make attention one op. Before linear layers move, as it cancels the views round them.

    before: softmax(permute(q) @ permute(k) / 8 + mask) @ permute(v)
    after:  permute(attention(q, k, v, mask, scale=0.125))
    """
    graph.apply((*TIDY, *attention.RULES))
    attention.note_unfused(graph)


def join_epilogues(graph: Graph) -> None:
    """Move reshapes from inside a linear layer to its input, and put the matmul first in sums.

    before: gelu(bias + reshape(reshape(x, [b * s, k]) @ w, [b, s, n]))
    after:  gelu(x @ w + bias)
    """
    linear.lift_reshapes(graph, TIDY)
    graph.apply((linear.put_linear_first,))


def drop_mixed_precision(graph: Graph) -> None:
    """Remove the casts that `ToMixedPrecision` puts after each product and round each norm.

    before: half(rms_norm(embedding + float(half(matmul(a, w, out_dtype="float32")))))
    after:  rms_norm(half((embedding + float(a @ w)) / 8))
    """
    if any(node.op == "matmul" and node.dtype != node.args[0].dtype for node in graph.nodes()):
        graph.apply((*TIDY, *casts.LATE_RULES))
        graph.apply((linear.put_linear_first,))


def merge_layers(graph: Graph) -> None:
    """One GEMM for dense layers that share an input. Last, as it needs each in its final form.

    before: attention(x @ wq + bq, x @ wk + bk, x @ wv + bv)
    after:  attention(*split(x @ concat(wq, wk, wv) + concat(bq, bk, bv)))
    """
    merging.merge_dense_layers(graph)
    merging.merge_quantized_layers(graph)
    graph.apply(TIDY)


PASSES = (
    tidy,
    name_functions,
    name_convolutions,
    move_channels_last,
    drop_casts,
    fuse_attention,
    join_epilogues,
    drop_mixed_precision,
    merge_layers,
)


def rewrite(mod: tvm.IRModule) -> tvm.IRModule:
    """Give every Relax function one spelling for linear layers, GELU, norms and attention.

    Signatures, attributes and values are kept, up to rounding.
    """
    return map_functions(mod, rewrite_function)


def rewrite_function(function: relax.Function, merges: bool = True) -> relax.Function:
    """A merge copies weights, which is free only where they are later bound or lifted."""

    def run_passes(graph: Graph) -> None:
        for each in () if graph.is_mutable else PASSES if merges else PASSES[:-1]:
            each(graph)

    return map_regions(function, run_passes)

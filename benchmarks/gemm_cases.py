"""The problems of gemm.py: what TVM compiles, and how PyTorch has cuBLAS do the same."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch.nn import functional
from tvm.relax import const, op

HUGE = 8192
E4M3, E5M2 = "float8_e4m3fn", "float8_e5m2"
DYNAMIC_ROWS = (1, 3, 8, 17, 43, 64, 100, 128, 255, 384, 512, 777, 1024, 1537, 2048, 3001, 4096)
DYNAMIC_ROWS += (8191, 12288, 16384)


@dataclass
class Case:
    name: str
    shapes: list  # As zoo.programs.program takes them.
    body: Callable
    peers: dict[str, Callable]  # The first computes the same values.
    dtype: str = "float16"
    options: dict = field(default_factory=dict)
    num_input: int | None = None  # The other tensors are weights.
    rows: int | None = None  # The value of the symbol "rows".


def dense(x, w, **options):
    return op.matmul(x, op.permute_dims(w), **options)


def bert_layers(rows):
    def layer(name, n, k, body, peers, residual=()):
        shapes = [*residual, (rows, k), (n, k), (n,)]
        return Case(f"BERT {name}, {rows} rows", shapes, body, peers, num_input=len(shapes) - 2)

    yield layer("QKV", 3072, 1024, op.linear, {"cuBLAS": functional.linear})
    # cuBLASLt's own GELU, which is the cheaper tanh form.
    gelu = {"cuBLAS": lambda x, w, b: torch._addmm_activation(b, x, w.T, use_gelu=True)}
    yield layer("up", 4096, 1024, lambda x, w, b: op.nn.gelu(op.linear(x, w, b)), gelu)
    peers = {
        "cuBLAS and a sum": lambda r, x, w, b: functional.linear(x, w, b).add_(r),
        # PyTorch lets it add the residual itself only in place, and with no bias.
        "cuBLAS": lambda r, x, w, b: r.addmm_(x, w.T),
    }
    for name, k in (("output", 1024), ("down", 4096)):
        yield layer(name, 1024, k, lambda r, *xwb: op.linear(*xwb) + r, peers, [(rows, 1024)])


def float8(dtype):
    def body(a, b, scale_a, scale_b):
        return op.astype(dense(a, b, out_dtype="float32") * scale_a * scale_b, "bfloat16")

    def peer(a, b, *scales):
        return torch._scaled_mm(a, b.T, *scales, out_dtype=torch.bfloat16)

    shapes = [(HUGE, HUGE)] * 2 + [(1, "float32")] * 2
    return Case(f"8192^3 {dtype}", shapes, body, {"cuBLAS": peer} if dtype == E4M3 else {}, dtype)


def float32_batch(transposed):
    def body(a, b):
        return op.matmul(a, op.permute_dims(b, [0, 2, 1]) if transposed else b)

    def strict(a, b):
        return a @ (b.mT if transposed else b)

    def tf32(a, b):
        torch.set_float32_matmul_precision("high")
        product = strict(a, b)
        torch.set_float32_matmul_precision("highest")
        return product

    peers = {
        "cuBLAS": strict,
        "cuBLAS in TF32": tf32,
        "cast, fp16, cast": lambda a, b: strict(a.half(), b.half()).float(),
    }
    name = f"fp32 64 x 1024^3, B as {'[N, K]' if transposed else '[K, N]'}"
    return Case(name, [(64, 1024, 1024)] * 2, body, peers, "float32", {"float32": "tf32"})


def packed_weights(rows, bits):
    """With a scale for each column. PyTorch has no such kernel, so `decoded` only checks it."""

    def body(x, packed, scales):
        if bits == 4:
            wide = op.astype(op.reshape(packed, (HUGE, HUGE // 2, 1)), "int32")
            packed = op.right_shift(
                op.left_shift(wide, const([28, 24], "int32")), const(28, "int32")
            )
        return op.matmul(x, op.reshape(op.astype(packed, "float16"), (HUGE, HUGE)) * scales)

    def decoded(x, packed, scales):
        halves = torch.stack([packed << 4 >> 4, packed >> 4], -1) if bits == 4 else packed
        return x @ (halves.reshape(HUGE, HUGE) * scales)

    shapes = [(rows, HUGE), (HUGE, HUGE * bits // 8, "int8"), (HUGE,)]
    return Case(f"packed int{bits}, {rows} rows", shapes, body, {"decoded": decoded}, num_input=1)


def resnet_convolutions(batch=32):
    """ResNet-50's distinct ones, with no epilogue. The stem's channels are padded for both."""
    layers = [
        (224, 8, 64, 7, 2)
    ]  # The image's side, channels in and out, the filter's side, stride.
    for side, width in ((56, 64), (28, 128), (14, 256), (7, 512)):
        before, channels, stride = (side, 64, 1) if side == 56 else (2 * side, 2 * width, 2)
        layers += [(before, channels, width, 1, 1), (before, width, width, 3, stride)]
        layers += [(before, channels, 4 * width, 1, stride), (side, width, 4 * width, 1, 1)]
        layers += [(side, 4 * width, width, 1, 1), (side, width, width, 3, 1)]
    for side, channels, filters, window, stride in dict.fromkeys(layers):
        settings = stride, window // 2

        def body(x, w, settings=settings):
            return op.nn.conv2d(x, w, *settings, data_layout="NHWC", kernel_layout="OHWI")

        def peer(x, w, settings=settings):
            x, w = (each.permute(0, 3, 1, 2) for each in (x, w))
            return functional.conv2d(x, w, None, *settings).permute(0, 2, 3, 1)

        shapes = [(batch, side, side, channels), (filters, window, window, channels)]
        name = f"ResNet {side}x{side}x{channels} to {filters}, {window}x{window}/{stride}"
        yield Case(name, shapes, body, {"cuDNN": peer}, num_input=1)


def odd_sizes(rows=4096):
    """Inputs and outputs are dense, so any copy that aligns them counts."""
    for n, k in ((30522, 768), (50257, 768), (1024, 857), (1024, 2730), (2730, 1024)):
        shapes, peers = [(rows, k), (n, k)], {"cuBLAS": functional.linear}
        yield Case(f"odd {rows}x{n}x{k}", shapes, dense, peers, num_input=1)


def all_cases():
    linear, matmul = {"cuBLAS": functional.linear}, {"cuBLAS": torch.matmul}
    square = [(HUGE, HUGE)] * 2
    for rows in (128, 1024, 12288):
        yield from bert_layers(rows)
    yield Case("8192^3 bfloat16, untuned", square, dense, linear, "bfloat16", {"tune": False})
    yield from map(float8, (E4M3, E5M2))
    integers = {"cuBLAS": lambda a, b: torch._int_mm(a, b.T)}
    yield Case("8192^3 int8", square, lambda a, b: dense(a, b, out_dtype="int32"), integers, "int8")
    yield Case("fp64 128x128x16384", [(128, 16384), (16384, 128)], op.matmul, matmul, "float64")
    yield from map(float32_batch, (True, False))
    for n, k in ((128, 64), (64, 128)):
        yield Case(f"128 x 128x{n}x{k}", [(128, 128, k), (128, k, n)], op.matmul, matmul)
    for rows in (1, 8):
        yield Case(f"{rows}x4096x4096", [(rows, 4096), (4096, 4096)], dense, linear, num_input=1)
    for rows in (1, 16):
        yield Case(f"unpacked, {rows} rows", [(rows, HUGE), square[0]], dense, linear, num_input=1)
        yield from (packed_weights(rows, bits) for bits in (4, 8))
    yield from resnet_convolutions()
    yield from odd_sizes()
    yield Case("4096^3", [(4096, 4096)] * 2, dense, linear)
    yield Case("4096^3 with a bias", [(4096, 4096), (4096, 4096), (4096,)], op.linear, linear)
    for rows in DYNAMIC_ROWS:
        for kind, size in (("dynamic", "rows"), ("static", rows)):
            shapes, peers = [(size, 1024), (1024, 1024), (1024,)], linear if size == "rows" else {}
            yield Case(f"{kind} {rows} rows", shapes, op.linear, peers, num_input=1, rows=rows)

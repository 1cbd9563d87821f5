"""The reduction kernel on 64 MiB of fp16, as a share of a device copy's bytes a second.

A case's bytes are those of its inputs and its output, each once. All run in CUDA graphs with a
cold L2.

python -m benchmarks.reductions [--tune] [--build-only]
"""

import argparse
import sys

import torch
from torch.nn import functional
from tvm.relax import const, op

from benchmarks import gemm
from benchmarks.gemm_cases import Case
from benchmarks.reports import Report, add_common_arguments, row

ELEMENTS = 1 << 25


def case(name, body, peer, *shapes):
    first = [ELEMENTS // -torch.Size(shapes[0]).numel() if n == -1 else n for n in shapes[0]]
    return Case(name, [tuple(first), *shapes[1:]], body, {"PyTorch": peer})


def group_norm(x):
    batch, pixels, channels = map(int, x.ty.shape.values)
    affine = (op.broadcast_to(const(n, "float16"), (pixels, channels // 32)) for n in (1, 0))
    grouped = op.reshape(x, (batch, pixels, 32, channels // 32))
    return op.reshape(op.nn.silu(op.nn.layer_norm(grouped, *affine, [1, 3])), x.ty.shape)


def all_cases():
    for width in 64, 1024, 32768, 1 << 20:
        yield case(
            f"mean of rows of {width}", lambda x: op.mean(x, 1), lambda x: x.mean(1), (-1, width)
        )
    for shape in (-1, 8, 128), (-1, 49, 1152), (-1, 3136, 96), (1, -1, 1024), (-1, 256, 30522):
        name = f"max down {shape[1:]}".replace("-1", "all")
        yield case(name, lambda x: op.max(x, 1), lambda x: x.amax(1), shape)
    for width in 128, 4096, 131072:
        yield case(
            f"softmax of rows of {width}", op.nn.softmax, lambda x: x.softmax(1), (-1, width)
        )
    for width in 32, 1024:
        yield case(
            f"layer norm of rows of {width}",
            lambda *x: op.nn.layer_norm(*x, -1),
            lambda x, *affine: functional.layer_norm(x, x.shape[1:], *affine),
            *((-1, width), (width,), (width,)),
        )
    for shape in (1, -1, 128), (-1, 4096, 320):
        yield case(
            f"group norm of {shape[2]} channels",
            group_norm,
            lambda x: functional.silu(functional.group_norm(x.mT, 32)).mT,
            shape,
        )
    yield case("tanh", op.tanh, torch.tanh, (-1, 1024))
    yield case("product with a gate", op.multiply, torch.mul, (32, -1, 96), (32, 1, 96))
    yield case(
        "transpose", lambda x: op.permute_dims(x, [0, 2, 1]), lambda x: x.mT, (-1, 4096, 256)
    )


def measure(case, ours):
    sets = [gemm.random_tensors(case) for _ in range(4)]
    found = torch.from_dlpack(ours(*sets[0]))
    expected = case.peers["PyTorch"](*(each.float() for each in sets[0]))
    assert (found - expected).norm() <= gemm.MAX_ERROR * expected.norm(), f"{case.name} is wrong"
    target, *sources = torch.zeros(5, ELEMENTS, dtype=torch.float16, device="cuda")
    us, copy_us = gemm.microseconds([(ours, sets), (target.copy_, [[x] for x in sources])])
    moved = found.nbytes + sum(each.nbytes for each in sets[0])
    yield row("ours", us, "us")
    yield row("of a copy", (moved / us) / (2 * target.nbytes / copy_us), "x")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tune", action="store_true")
    add_common_arguments(parser, "reductions")
    settings, cases = parser.parse_args(), list(all_cases())
    functions, report = gemm.build(settings, cases, tune=settings.tune), Report(settings)
    for each in () if settings.build_only else cases:
        report.add_case(each.name, measure(each, functions[each.name]))
    return report.has_missed()


if __name__ == "__main__":
    sys.exit(main())

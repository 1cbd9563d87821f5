"""Attention alone, untuned, beside cuDNN's. Each case has 16,384 tokens and a width of 2,048."""

import argparse
import functools
import itertools
import sys

import torch
import tvm
from torch.nn.attention import SDPBackend, sdpa_kernel
from tvm import relax

from benchmarks.builds import build_library
from benchmarks.gemm import microseconds, through_tvm
from benchmarks.reports import Report, add_common_arguments, row
from tvm_cutlass_byoc import partition_for_cutlass
from zoo import programs

TOKENS, WIDTH = 16384, 2048
CASES = list(itertools.product((64, 128), (False, True), (256, 512, 1024, 2048, 4096, 8192)))
MAX_ERROR = 2e-3
SPEED = "speed over cuDNN"


def shape_of(head, seq):
    return TOKENS // seq, seq, WIDTH // head, head


def program_of(head, is_causal, seq):
    body = functools.partial(relax.op.nn.attention, causal_mask="TopLeft" if is_causal else None)
    return programs.program(body, *[shape_of(head, seq)] * 3)


def cudnn(is_causal, *tensors):
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        by_head = (x.transpose(1, 2) for x in tensors)
        attended = torch.nn.functional.scaled_dot_product_attention(*by_head, is_causal=is_causal)
    return attended.transpose(1, 2)


def partition():
    mod = tvm.IRModule()
    for number, case in enumerate(CASES):
        mod[f"case{number}"] = program_of(*case)["main"].with_attr("global_symbol", f"case{number}")
    return partition_for_cutlass(mod)


def measure(function, head, is_causal, seq):
    tensors = torch.randn(3, *shape_of(head, seq), device="cuda", dtype=torch.half).unbind()
    engines = through_tvm(function), functools.partial(cudnn, is_causal)
    found, expected = (torch.from_dlpack(run(*tensors)).float() for run in engines)
    assert (found - expected).norm() <= MAX_ERROR * expected.norm()
    ours, theirs = microseconds([(run, [tensors]) for run in engines])
    yield row("ours", ours, "us")
    yield row("rate", (2 if is_causal else 4) * TOKENS * seq * WIDTH / ours / 1e6, "TFLOP/s")
    yield row(SPEED, theirs / ours, "x", at_least=0.95)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_common_arguments(parser, "attention")
    settings = parser.parse_args()
    library, report = build_library(settings, "attention", partition), Report(settings)
    if not settings.build_only:
        machine = relax.VirtualMachine(library, tvm.cuda())
        for number, (head, is_causal, seq) in enumerate(CASES):
            title = f"heads of {head}, {seq} tokens{', causal' * is_causal}"
            report.add_case(title, measure(machine[f"case{number}"], head, is_causal, seq))
        report.add_mean(SPEED)
    return report.has_missed()


if __name__ == "__main__":
    sys.exit(main())

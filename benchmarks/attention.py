"""Attention alone, untuned, beside cuDNN's. Each case has 16,384 tokens and a width of 2,048.

python -m benchmarks.attention [--log FILE] [--build-only]
"""

import argparse
import functools
import itertools
import statistics

import torch
import tvm
from torch.nn.attention import SDPBackend, sdpa_kernel
from tvm import relax

from benchmarks.gemm import microseconds, through_tvm
from tvm_cutlass_byoc import partition_for_cutlass
from zoo import programs

TOKENS, WIDTH = 16384, 2048
CASES = list(itertools.product((64, 128), (False, True), (256, 512, 1024, 2048, 4096, 8192)))
MAX_ERROR = 2e-3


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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--log", help="a tuning log to take the kernels from")
    parser.add_argument("--build-only", action="store_true", help="needs no GPU")
    arguments, mod, speeds = parser.parse_args(), tvm.IRModule(), []
    for number, case in enumerate(CASES):
        mod[f"case{number}"] = program_of(*case)["main"].with_attr("global_symbol", f"case{number}")
    library = programs.build(partition_for_cutlass(mod), tune=False, log=arguments.log).jit()
    if arguments.build_only:
        return
    machine = relax.VirtualMachine(library, tvm.cuda())
    print(torch.cuda.get_device_name())
    for number, (head, is_causal, seq) in enumerate(CASES):
        tensors = torch.randn(3, *shape_of(head, seq), device="cuda", dtype=torch.half).unbind()
        engines = through_tvm(machine[f"case{number}"]), functools.partial(cudnn, is_causal)
        found, expected = (torch.from_dlpack(run(*tensors)).float() for run in engines)
        assert (found - expected).norm() <= MAX_ERROR * expected.norm()
        ours, theirs = microseconds([(run, [tensors]) for run in engines])
        speeds.append(theirs / ours)
        rate = (2 if is_causal else 4) * TOKENS * seq * WIDTH / ours / 1e6
        title = f"heads of {head}, {seq} tokens{', causal' * is_causal}"
        print(f"{title:36} {ours:7.1f} us {rate:4.0f} TFLOP/s {speeds[-1]:.3f}x cuDNN", flush=True)
    print(f"geometric mean {statistics.geometric_mean(speeds):.3f}x, least {min(speeds):.3f}x")


if __name__ == "__main__":
    main()

"""GEMMs through a compiled TVM module, beside cuBLAS, and convolutions beside cuDNN.

All run in CUDA graphs with a cold L2.

python -m benchmarks.gemm [--only TEXT ...] [--no-tune] [--build-only]
"""

import argparse
import functools
import itertools
import json
import math
import statistics
import sys

import torch
import tvm
import tvm_ffi
from tvm import relax

from benchmarks.builds import build_library
from benchmarks.gemm_cases import DYNAMIC_ROWS, E4M3, E5M2, all_cases
from benchmarks.reports import Report, add_common_arguments, row
from tvm_cutlass_byoc import partition_for_cutlass
from tvm_cutlass_byoc.cli.bench.engines import in_cuda_graph
from zoo import programs

COLD_BYTES, MOST_SETS = 256 << 20, 96
ROUNDS, SAMPLE_MS = 9, 2
MAX_ERROR = 5e-3


def module_of(case):
    bounds = {"rows": (1, max(DYNAMIC_ROWS))} if "rows" in case.shapes[0] else None
    settings = {"dtype": case.dtype, "bounds": bounds, "num_input": case.num_input}
    return programs.program(case.body, *case.shapes, **settings)


def build(settings, cases, **options):
    """Cases with the same options share a library, so that their kernels compile together."""
    functions = {}
    for number, own in enumerate({json.dumps(x.options): x.options for x in cases}.values()):
        mod, names = tvm.IRModule(), {}
        for case in (case for case in cases if case.options == own):
            names[case.name] = name = "dynamic" if "rows" in case.shapes[0] else f"case{len(names)}"
            mod[name] = module_of(case)["main"].with_attr("global_symbol", name)
        partition = functools.partial(partition_for_cutlass, mod)
        library = build_library(settings, f"cases-{number}", partition, **options | own)
        if not settings.build_only:
            machine = relax.VirtualMachine(library, tvm.cuda())
            functions |= {title: through_tvm(machine[name]) for title, name in names.items()}
    return functions


def through_tvm(function):
    def run(*tensors):
        with tvm_ffi.use_raw_stream(tvm.cuda(), torch.cuda.current_stream().cuda_stream):
            return function(*map(tvm_ffi.from_dlpack, tensors))

    return run


def random_tensors(case):
    tensors = []
    for shape in case.shapes:
        *sizes, dtype = shape if shape[-1] in ("float32", "int8") else (*shape, case.dtype)
        values = torch.randn([case.rows if n == "rows" else n for n in sizes], device="cuda")
        tensors.append((values * (30 if dtype == "int8" else 0.5)).to(getattr(torch, dtype)))
    return tensors


def microseconds(engines):
    """The median time of one call of each (function, sets of tensors). They take turns."""
    graphs = [
        in_cuda_graph(lambda run=run, sets=sets: [run(*each) for each in sets])
        for run, sets in engines
    ]

    def sample(graph, repeats):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graph()
        start.record()
        for _ in range(repeats):
            graph()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / repeats

    repeats = [math.ceil(SAMPLE_MS / sample(graph, 1)) for graph in graphs]
    rounds = [list(map(sample, graphs, repeats)) for _ in range(ROUNDS)]
    medians = map(statistics.median, zip(*rounds, strict=True))
    return [1e3 * ms / len(sets) for ms, (_, sets) in zip(medians, engines, strict=True)]


def cold_sets(case):
    first = random_tensors(case)
    count = min(max(COLD_BYTES // sum(tensor.nbytes for tensor in first), 2), MOST_SETS)
    return [first, *([tensor.clone() for tensor in first] for _ in range(count - 1))]


def measure(case, ours):
    sets = cold_sets(case)
    for peer in itertools.islice(case.peers.values(), 1):
        found, expected = torch.from_dlpack(ours(*sets[0])).double(), peer(*sets[0]).double()
        assert (found - expected).norm() <= MAX_ERROR * expected.norm(), f"{case.name} is wrong"
    engines = {"ours": ours, **case.peers}
    own, *others = microseconds([(run, sets) for run in engines.values()])
    yield row("ours", own, "us")
    for peer, theirs in zip(case.peers, others, strict=True):
        yield row(f"speed over {peer}", theirs / own, "x")


def pairs_of(cases, functions):
    """The figures that compare two of our own cases."""
    pairs = {
        "e5m2 over e4m3": [(f"8192^3 {E5M2}", f"8192^3 {E4M3}")],
        "with a bias over without": [("4096^3 with a bias", "4096^3")],
        "dynamic over static": [(f"dynamic {n} rows", f"static {n} rows") for n in DYNAMIC_ROWS],
    }
    for bits, rows in itertools.product((4, 8), (1, 16)):
        names = f"packed int{bits}, {rows} rows", f"unpacked, {rows} rows"
        pairs[f"int{bits} over fp16, {rows} rows"] = [names]
    # The two of a pair take turns, because the clock falls under a long load.
    engines = {case.name: (functions[case.name], case) for case in cases}
    for title, names in pairs.items():
        ratios = []
        for pair in filter(set(engines).issuperset, names):
            a, b = microseconds([(run, cold_sets(case)) for run, case in map(engines.get, pair)])
            ratios.append(a / b)
        if ratios:
            yield row(f"the most time of {title}", max(ratios), "x")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=[""], help="parts of the cases' names")
    parser.add_argument("--no-tune", dest="tune", action="store_false")
    add_common_arguments(parser, "gemm")
    settings = parser.parse_args()
    cases = [case for case in all_cases() if any(text in case.name for text in settings.only)]
    functions, report = build(settings, cases, tune=settings.tune), Report(settings)
    torch.backends.cudnn.benchmark = True
    if not settings.build_only:
        for case in cases:
            report.add_case(case.name, measure(case, functions[case.name]))
        for group, peer in {"BERT": "cuBLAS", "dynamic": "cuBLAS", "ResNet": "cuDNN"}.items():
            report.add_mean(f"speed over {peer}", group=group)
        report.add_case("pairs", pairs_of(cases, functions))
    return report.has_missed()


if __name__ == "__main__":
    sys.exit(main())

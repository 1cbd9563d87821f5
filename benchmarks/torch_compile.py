"""torch.compile with our backend against Inductor's reduce-overhead, with freezing and without."""

import argparse
import copy
import functools
import sys

import torch

from benchmarks.random_bert import random_bert, request
from benchmarks.reports import add_common_arguments, row, run_jobs
from tvm_cutlass_byoc import call_stats
from tvm_cutlass_byoc.cli.bench import engines
from tvm_cutlass_byoc.cli.bench.measure import relative_errors, time_interleaved
from zoo.models import perturb

KINDS = {"ours": {"backend": "tvm_cutlass"}, "inductor": {"mode": "reduce-overhead"}}


def model_and_inputs(name, batch, seq):
    if name == "bert":
        return random_bert("large"), engines.on_gpu(request(batch, seq))
    layer = torch.nn.TransformerEncoderLayer(768, 12, 3072, batch_first=True)
    model = perturb(torch.nn.TransformerEncoder(layer, 12, enable_nested_tensor=False))
    return model, {"src": torch.randn(batch, seq, 768, device="cuda", dtype=torch.half)}


@torch.no_grad()
def compare(_, name, shape, weights):
    """One switch freezes both, and each job has a process of its own."""
    torch._inductor.config.freezing = freezes = weights == "frozen"
    model, inputs = model_and_inputs(name, *map(int, shape.split("x")))
    models = {title: copy.deepcopy(model).cuda().half() for title in KINDS}
    runs = {t: functools.partial(torch.compile(models[t], **KINDS[t]), **inputs) for t in KINDS}
    for run in [*runs.values()] * 3:
        run()
    yield None
    wide = {name: x.float() if x.is_floating_point() else x for name, x in inputs.items()}
    (error,) = relative_errors([runs["ours"]()[0]], [model.cuda()(**wide)[0]])
    times = {title: each.median_ms for title, each in time_interleaved(runs).items()}
    stats = call_stats(models["ours"])
    yield row("error", error, at_most=3.5e-3)
    yield row("left to PyTorch", len({*stats.in_pytorch, *stats.ops_in_pytorch}), at_most=0)
    yield from (row(title, median, "ms") for title, median in times.items())
    bar = 1.15 if freezes else 1.1
    yield row("speed over Inductor", times["inductor"] / times["ours"], "x", at_least=bar)


def main():
    usual = [f"{x}:8x128:{kind}" for x in ("bert", "encoder") for kind in ("frozen", "borrowed")]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=usual, help=f"such as {usual[0]}")
    add_common_arguments(parser, "torch_compile", case_timeout=300)
    settings = parser.parse_args()
    cases = {case: ("compare", *case.split(":")) for case in settings.cases}
    return run_jobs("benchmarks.torch_compile", {}, cases, settings).has_missed()


if __name__ == "__main__":
    sys.exit(main())

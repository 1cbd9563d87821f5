"""The jobs of bert.py. Each runs in its own process, and yields rows."""

import dataclasses
import functools
import os
import pickle
import time
from pathlib import Path

import numpy as np
import torch

from benchmarks.builds import build_folder
from benchmarks.hand_fused import hand_fused, unpadded_chain
from benchmarks.random_bert import random_bert, request
from benchmarks.reports import MIB, gpu_bytes_in_use, guarded, row
from tvm_cutlass_byoc import load
from tvm_cutlass_byoc.cli.bench import engines, floor, kernels, stock, tuned
from tvm_cutlass_byoc.cli.bench.measure import relative_errors, time_interleaved, time_once
from tvm_cutlass_byoc.compiling import as_compiled
from tvm_cutlass_byoc.frontend import from_huggingface
from tvm_cutlass_byoc.options import Options
from tvm_cutlass_byoc.report import report_on
from tvm_cutlass_byoc.runtime.weights import read_weights

MAX_ERROR = 3.5e-3
SPEED_BARS = {("large", "1x128"): 1.85, ("large", "8x128"): 1.35, ("large", "32x384"): 1.42}
OTHER_SPEED_BAR = 1.1
SOAK_CALLS = 5000
HOST_TIME_LOADS = 5
TRIALS = 512


def path_of(settings, *parts):
    layers = [f"{settings.layers}-layers"] if settings.layers else []
    return settings.work / "-".join([*layers, *parts])


def extents(shape):
    return ((1, 32), (1, 512)) if shape == "dynamic" else tuple(map(int, shape.split("x")))


def build_ours(settings, size, shape, drop_padding=False):
    folder = path_of(settings, size, shape, *["unpadded"] * drop_padding)
    options = {"tune": settings.tune, **settings.options}
    Options.parse(options)
    module = random_bert(size, settings.layers)
    start = time.perf_counter()
    mod, params = from_huggingface(module, *extents(shape))
    imported = time.perf_counter()
    build_folder(settings, folder, mod, params, drop_padding=drop_padding, **options)
    yield row("import", imported - start, "s")
    yield row("compile", time.perf_counter() - imported, "s")
    if shape != "dynamic" and "profile" in settings.rows:
        calls = floor.calls_of(mod, params, options, {})
        path_of(settings, size, shape, "calls").write_bytes(pickle.dumps(calls))
    if size == "large" and shape in ("8x128", "dynamic") and not settings.reuse:
        report = report_on(as_compiled(mod, params, Options.parse({**options, "tune": False})))
        yield row("matmuls left to TVM", len(report.declined), at_most=0, text=str(report))


def build_tvm(settings, size, shape):
    path = path_of(settings, size, shape, "tvm.so")
    if not path.exists():
        mod, _ = from_huggingface(random_bert(size, settings.layers), *extents(shape))
        start = time.perf_counter()
        stock.build_stock(mod, Options.parse(settings.options).sm, path)
        yield row("compile", time.perf_counter() - start, "s")


def build_tuned_tvm(settings, size, shape):
    path = path_of(settings, size, shape, "tvm-tuned.so")
    if not path.exists() and not settings.build_only:
        mod, _ = from_huggingface(random_bert(size, settings.layers), *extents(shape))
        sm, database = Options.parse(settings.options).sm, settings.work / "meta_schedule"
        yield {"name": "search", "text": str(tuned.build_tuned(mod, sm, path, database, TRIALS))}


def static_case(settings, size, shape):
    case = StaticCase(settings, size, shape)
    if "torch-compile" in settings.rows:
        yield from guarded(case.prepare_torch_compile())
    if "other-peers" in settings.rows:
        yield from guarded(case.prepare_other_peers())
    drops_padding = "padding" in settings.rows and (size, shape) == ("large", "32x384")
    if drops_padding:
        yield from guarded(case.prepare_unpadded_chain())
    yield None
    yield from case.check_ours()
    is_headline = (size, shape) == ("large", "8x128")
    groups = [
        (True, case.speed),
        ("other-peers" in settings.rows, case.against_other_peers),
        ("host" in settings.rows, case.host_time),
        ("dynamic" in settings.rows and size == "large", case.against_dynamic),
        ("tvm" in settings.rows and is_headline, case.against_tvm),
        ("tvm-tuned" in settings.rows and is_headline, case.against_tuned_tvm),
        (drops_padding, case.unpadded),
        ("profile" in settings.rows, case.profile),  # Last, since CUPTI slows all later launches.
    ]
    for wanted, group in groups:
        if wanted:
            yield from guarded(group())


class StaticCase:
    def __init__(self, settings, size, shape):
        self.path = functools.partial(path_of, settings, size)
        self.size, self.shape = size, shape
        self.module = random_bert(size, settings.layers).cuda()
        self.inputs = engines.on_gpu(request(*extents(shape)))
        self.expected = self.run_torch("float32")
        self.peers, self.other_peers = {}, {}

    def run_torch(self, dtype):
        return engines.torch_eager(self.module, self.inputs, dtype)()

    def error_row(self, name, outputs, at_most=None):
        errors = relative_errors(outputs, self.expected)
        return row(f"error of {name}", np.max(errors), at_most=at_most, by_output=errors)

    def engine(self, *build):
        return functools.partial(load(self.path(*build)), **self.inputs)

    def on_plain_vm(self, library):
        weights = read_weights(self.path(self.shape) / "weights.safetensors")
        in_order = [weights[spec.name] for spec in self.ours.func.manifest.weights]
        return engines.tvm_in_graph(library, in_order, self.inputs)

    def prepare_torch_compile(self):
        start = time.perf_counter()
        self.peers["torch.compile"] = engines.torch_compile(self.module, self.inputs, "float16")
        yield row("torch.compile's build", time.perf_counter() - start, "s")

    def prepare_other_peers(self):
        start, mode = time.perf_counter(), "max-autotune-no-cudagraphs"
        self.other_peers["the hand-fused chain"] = hand_fused(self.module, self.inputs)
        peer = engines.torch_compile(self.module, self.inputs, "float16", mode)
        self.other_peers["max-autotune"] = peer
        yield row("the other peers' builds", time.perf_counter() - start, "s")

    def prepare_unpadded_chain(self):
        batch, seq = extents(self.shape)
        lengths, start = np.random.default_rng(0).integers(16, seq + 1, batch), time.perf_counter()
        self.ragged = engines.on_gpu(request(batch, seq, lengths))
        self.unpadded_chain = unpadded_chain(self.module, self.ragged)
        yield row("the unpadded chain's build", time.perf_counter() - start, "s")

    def check_ours(self):
        before = gpu_bytes_in_use()
        self.ours = self.engine(self.shape)
        first = self.ours()
        weights = (self.path(self.shape) / "weights.safetensors").stat().st_size
        memory = (gpu_bytes_in_use() - before - weights) / MIB
        yield self.error_row("ours", first, at_most=MAX_ERROR)
        yield self.error_row("PyTorch in fp16", self.run_torch("float16"))
        differing = sum(not all(map(torch.equal, first, self.ours())) for _ in range(5))
        yield row("runs of 5 with other bits", differing, at_most=0)
        limit = 100 if self.shape == "8x128" else None
        yield row("GPU memory beyond the weights", memory, "MiB", at_most=limit)

    def speed(self):
        times = time_interleaved({"ours": self.ours, **self.peers})
        for name, timing in times.items():
            yield row(name, timing.median_ms, "ms", spread_ms=timing.spread_ms)
        bar = SPEED_BARS.get((self.size, self.shape), OTHER_SPEED_BAR)
        for name, peer in self.peers.items():
            yield self.error_row(name, peer())
            yield row(
                f"speed over {name}", times[name].median_ms / times["ours"].median_ms, "x", bar
            )

    def against_other_peers(self):
        for name, peer in self.other_peers.items():
            yield self.error_row(name, peer())
            ours, theirs = medians(self.ours, peer)
            yield row(f"speed over {name}", theirs / ours, "x", at_least=1)

    def host_time(self):
        # Two loads of one model differ by up to 20 us, with where their memory lies.
        loads = {}
        for number in range(HOST_TIME_LOADS):
            loads["ours", number] = self.engine(self.shape)
            loads["bare", number] = self.on_plain_vm(self.path(self.shape) / "model.so")
        rest_s = 4e-3 * medians(self.ours)[0]
        times = time_interleaved(loads, rehearse=True, rest_s=rest_s)
        added = [
            1e3 * (times["ours", number].median_ms - times["bare", number].median_ms)
            for number in range(HOST_TIME_LOADS)
        ]
        yield row(
            "added to the bare graph's replay", np.mean(added), "us", at_most=25, by_load=added
        )

    def against_dynamic(self):
        dynamic = self.engine("dynamic")
        yield self.error_row("the dynamic build", dynamic(), at_most=MAX_ERROR)
        ours, theirs = medians(self.ours, dynamic)
        yield row("time of the dynamic build over the static", theirs / ours, "x", at_most=1.07)

    def against_tvm(self):
        yield from self.against_library("stock TVM", "tvm.so", 7)

    def against_tuned_tvm(self):
        yield from self.against_library("tuned TVM", "tvm-tuned.so", 3)

    def against_library(self, name, file, bar):
        peer = self.on_plain_vm(self.path(self.shape, file))
        yield self.error_row(name, peer())
        ours, theirs = medians(self.ours, peer)
        yield row(name, theirs, "ms")
        yield row(f"speed over {name}", theirs / ours, "x", at_least=bar)

    def unpadded(self):
        ours, mask = self.engine(self.shape, "unpadded"), self.inputs["attention_mask"]
        usual = mask.clone()
        mask.copy_(self.ragged["attention_mask"])
        try:
            hidden, pooled = self.run_torch("float32")
            errors = relative_errors(ours(), (hidden * mask[..., None], pooled))
            yield row("error with padding dropped", np.max(errors), at_most=MAX_ERROR)
            errors = relative_errors(self.unpadded_chain(), (hidden[mask.bool()], pooled))
            yield row("error of the unpadded chain", np.max(errors))
            mine, chain = medians(ours, self.unpadded_chain)
            yield row("ours with padding dropped", mine, "ms")
            yield row("the unpadded chain", chain, "ms")
            yield row("its speed over the unpadded chain", chain / mine, "x", at_least=1.25)
            mine, *others = medians(ours, *self.peers.values())
            for name, theirs in zip(self.peers, others, strict=True):
                yield row(f"its speed over padded {name}", theirs / mine, "x", at_least=1.8)
        finally:
            mask.copy_(usual)

    def profile(self):
        calls = pickle.loads(self.path(self.shape, "calls").read_bytes())
        times = kernels.profile_kernels(self.ours, calls)
        details = [dataclasses.asdict(kernel) for kernel in times]
        yield {"name": "by kernel", "kernels": details, "text": kernels.format_kernels(times)}


def dynamic_case(settings, size):
    module = random_bert(size, settings.layers).cuda()
    requests = [engines.on_gpu(request(*shape)) for shape in ((1, 1), (3, 43), (8, 128), (2, 512))]
    expected = [engines.torch_eager(module, inputs, "float32")() for inputs in requests]
    pool = engines.on_gpu(request(32, 512))
    yield None
    model = load(path_of(settings, size, "dynamic"))

    def at(batch, seq):
        return functools.partial(model, **{name: x[:batch, :seq] for name, x in pool.items()})

    if "dynamic" in settings.rows:
        shapes = [(1 + index % 8, 5 + 13 * index) for index in range(24)]
        extra = [time_once(at(*shape)) - time_once(at(*shape)) for shape in shapes]
        yield row("the first call at a new shape adds, median", np.median(extra), "ms", at_most=10)
        yield row("the first call at a new shape adds, worst", max(extra), "ms")
        for inputs, reference in zip(requests, expected, strict=True):
            error = np.max(relative_errors(model(**inputs), reference))
            yield row("error at {}x{}".format(*inputs["input_ids"].shape), error, at_most=MAX_ERROR)
    if "soak" in settings.rows:
        readings = []
        shapes = np.random.default_rng(0).integers(1, (9, 129), (SOAK_CALLS, 2)).tolist()
        for part in (shapes[: SOAK_CALLS // 5], shapes[SOAK_CALLS // 5 :]):
            for shape in part:
                at(*shape)()
            readings.append(np.array([gpu_bytes_in_use(), host_bytes_in_use()]))
        for kind, growth in zip(("GPU", "host"), (readings[1] - readings[0]) / MIB, strict=True):
            yield row(
                f"{kind} memory gained in the last 4/5 of {SOAK_CALLS} calls",
                growth,
                "MiB",
                at_most=16,
            )


def medians(*runs):
    return [timing.median_ms for timing in time_interleaved(dict(enumerate(runs))).values()]


def host_bytes_in_use():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

"""The search and its log, on a mock of the GPU."""

import itertools
import json
import math
import multiprocessing

import numpy as np
import pytest
import tvm
from tvm.relax import op

from tests.kernels.test_grouped_gemm import by_index
from tests.support.configs import candidates
from tests.support.mock_harness import MockHarness, kernel_of
from tvm_cutlass_byoc import CutlassError, partition_for_cutlass, tune_cutlass_kernels
from tvm_cutlass_byoc.backend.partitions import CONFIG, partitions
from tvm_cutlass_byoc.compiling import as_compiled
from tvm_cutlass_byoc.kernels import Plan, estimates
from tvm_cutlass_byoc.kernels.attention.projected import HopperProjectedAttention
from tvm_cutlass_byoc.kernels.gemm.hopper import HopperGemm
from tvm_cutlass_byoc.kernels.gemm.tiled import AnyGemm
from tvm_cutlass_byoc.options import Options
from tvm_cutlass_byoc.profiler.log import Entry, Timing, TuningLog, key_of
from tvm_cutlass_byoc.runtime.device import GpuInfo
from zoo.programs import program, workloads_of


def dense(m=1000, n=512, k=128, **options):
    return program(op.linear, (m, k), (n, k), num_input=1, **options)


def ranked(mod, number=0):
    """A workload, and one config of each of its kernels, the cost model's best first."""
    workload = workloads_of(mod)[number]
    kernels = {}
    for config in estimates(workload, Options(90)):
        kernels.setdefault(kernel_of(workload, config), config)
    return list(kernels), list(kernels.values())


@pytest.fixture
def gpu(monkeypatch):
    return MockHarness().install(monkeypatch)


@pytest.fixture
def log(tmp_path):
    return tmp_path / "tuning log é.jsonl"


@pytest.fixture
def plans(log):
    def plans(mod, **options):
        tuned, _ = tune_cutlass_kernels(partition_for_cutlass(mod), 90, log=log, **options)
        return [Plan.from_text(str(function.attrs[CONFIG])) for _, function in partitions(tuned)]

    return plans


def test_the_fastest_is_chosen_and_the_log_spares_a_second_search(gpu, plans):
    kernels, configs = ranked(dense())
    gpu.alone[kernels[5]] = 8
    assert plans(dense())[0].configs == (configs[5],)
    gpu.calls.clear()
    assert plans(dense())[0].configs == plans(dense(), tune=False)[0].configs == (configs[5],)
    assert not gpu.calls


def test_a_grouped_gemm_is_timed_on_offsets_that_spread_its_rows(gpu, plans):
    copied = []
    gpu.copy_in = lambda _, values: copied.append(np.frombuffer(values, "int32"))
    plans(by_index(rows=1000))
    offsets, sources = ([x for x in copied if len(x) == length] for length in (5, 1000))
    assert offsets
    assert all(ends[-1] == 1000 and np.diff(ends, prepend=0).min() > 150 for ends in offsets)
    assert sources
    assert all(len(set(rows)) > 500 and rows.min() >= 0 and rows.max() < 1000 for rows in sources)


def test_a_gpu_that_throttles_under_load_is_timed_at_its_full_clock(gpu, plans, log):
    gpu.burst = 0.02
    gpu.alone[ranked(dense())[0][5]] = 8
    plans(dense())
    best, *others = Entry.from_line(log.read_text()).timings
    assert best.us == 8
    assert max(timing.us for timing in others) <= 11


@pytest.mark.parametrize("options", [{"tune": False}, {"budget": 0}])
def test_without_timing_the_cost_model_decides(gpu, plans, options):
    assert plans(dense(), **options)[0].configs == (ranked(dense())[1][0],)
    assert not gpu.calls["replay"]


@pytest.mark.parametrize(("fault", "report"), [("wrong", "are wrong"), ("crashing", "hung")])
def test_a_faulty_candidate_is_dropped_and_reported(gpu, plans, fault, report):
    kernels, configs = ranked(dense())
    gpu.alone |= {kernels[0]: 1, kernels[3]: 8}
    getattr(gpu, fault).add(kernels[0])
    with pytest.warns(UserWarning, match=f"Dropped .*{report}"):
        assert plans(dense())[0].configs == (configs[3],)
    assert plans(dense(), tune=False)[0].configs == (configs[3],)


def test_the_model_has_the_last_word(gpu, plans):
    def two_layers(x, w, v):
        return op.linear(op.nn.relu(op.linear(x, w)), v)

    mod = program(two_layers, (1000, 128), (512, 128), (256, 512), num_input=1)
    kernels, configs = ranked(mod)
    gpu.alone |= {kernels[1]: 8, kernels[2]: 9}
    gpu.in_model[kernels[1]] = 12
    assert plans(mod)[0].configs == (configs[2],)


def test_separate_functions_are_not_timed_as_one_chain(gpu, plans):
    mod = tvm.IRModule()
    for name, each in {"first": dense(), "second": dense(n=256)}.items():
        mod[name] = each["main"].with_attr("global_symbol", name)
    kernels, configs = ranked(dense())
    gpu.alone |= {kernels[1]: 8, kernels[2]: 9}
    gpu.in_model[kernels[1]] = 12
    assert plans(mod)[0].configs == (configs[1],)


@pytest.mark.parametrize("sizes", [(8, 512), (8, 256), (1, 64)])
def test_dynamic_attention_with_few_heads_gets_a_static_builds_kernel(plans, sizes):
    bounds = {"batch": (1, 32), "seq": (1, 512)}
    mod = program(op.nn.attention, *[("batch", "seq", 3, 256)] * 3, bounds=bounds)
    (plan,), (workload,) = plans(mod, tune=False), workloads_of(mod)
    values = workload.signature.values(dict(zip(bounds, sizes, strict=True)))
    assert estimates(workload.at(values), Options(90))[plan.config_at(workload, values)] < 1.02


def test_dynamic_attention_tells_many_short_sequences_from_few_long_ones(plans):
    bounds = {"batch": (1, 64), "seq": (16, 512)}
    mod = program(op.nn.attention, *[("batch", "seq", 16, 64)] * 3, bounds=bounds)
    (plan,), (workload,) = plans(mod, tune=False), workloads_of(mod)
    for sizes in itertools.product((3, 20, 64), (30, 64, 190, 250, 384)):
        values = workload.signature.values(dict(zip(bounds, sizes, strict=True)))
        assert estimates(workload.at(values), Options(90))[plan.config_at(workload, values)] < 1.15


def test_a_dynamic_gemm_changes_its_kernel_where_its_waves_do(plans):
    bounds = {"batch": (1, 64), "seq": (16, 512)}
    mod = program(op.linear, ("batch", "seq", 4096), (1024, 4096), num_input=1, bounds=bounds)
    (plan,), (workload,) = plans(mod, tune=False), workloads_of(mod)
    for seq in range(290, 512, 19):
        values = workload.signature.values({"batch": 7, "seq": seq})
        assert estimates(workload.at(values), Options(90))[plan.config_at(workload, values)] < 1.05


def test_no_cluster_shares_loads_along_two_axes():
    """At a ragged edge, a block's two peers could drift apart by all of its stages."""
    configs = candidates(workloads_of(dense())[0], Options(90))
    clusters = {(c.cluster_m, c.cluster_n) for c in configs if isinstance(c, HopperGemm)}
    assert len(clusters) > 1
    assert all(1 in cluster for cluster in clusters)


def test_a_dynamic_build_keeps_few_kernels_and_the_best_at_a_named_size(gpu, plans):
    mod = dense("rows", bounds={"rows": (1, 4096)})
    kernels, configs = ranked(dense(777))
    gpu.alone[kernels[7]] = 9.9
    (plan,) = plans(mod, sizes=[{"rows": 777}])
    assert len(set(plan.configs)) <= 9
    assert plan.config_at(workloads_of(mod)[0], (777,)) == configs[7]
    with pytest.raises(CutlassError, match="dynamic dimensions are: rows"):
        plans(mod, sizes=[{"seq": 8}])


def test_a_choice_is_not_reused_for_another_problem():
    mods = [dense(), dense(k=126), dense(dtype="bfloat16"), *map(dense, (1023, 1024, 1025, 2001))]
    mods.append(program(op.matmul, (1000, 128), (128, 512), num_input=1))
    assert len({key_of(workloads_of(mod)[0], Options(90)) for mod in mods}) == len(mods)


def test_a_batched_gemm_shares_the_dense_kernels_and_counts_its_batch_in_the_waves():
    def nt(a, b):
        return op.matmul(a, op.permute_dims(b, [0, 2, 1]))

    one, many = dense(256, 256, 512), program(nt, (512, 256, 512), (512, 256, 512))
    assert set(ranked(many)[0]) <= set(ranked(one)[0])
    small, large = (ranked(mod)[1][0] for mod in (one, many))
    assert small.tile_m * small.tile_n < large.tile_m * large.tile_n


def test_one_row_by_a_large_weight_runs_on_hoppers_kernel():
    """Memory bounds every kernel there, and Ampere's main loop gets less of it."""
    assert isinstance(ranked(dense(1, 8192, 8192))[1][0], HopperGemm)


def test_options_do_what_their_names_say(gpu, plans, log):
    def timed(mod, **options):
        log.unlink(missing_ok=True)
        plans(mod, **options)
        return [t.config for t in Entry.from_line(log.read_text()).timings]

    assert len(timed(dense(), find_first_valid=True)) == 1
    everything = candidates(workloads_of(dense())[0], Options(90))
    assert set(timed(dense(), profile_all=True)) == set(everything)
    aligned = timed(dense(), profile_all=True, profile_all_alignments=True)
    assert {config.alignment for config in aligned if hasattr(config, "alignment")} == {2, 4, 8}
    assert {config.split_k for config in timed(dense(64, 64, 8192), split_k_slices=[4])} == {4}
    wide = timed(dense(dtype="float32"), use_3xtf32=True)
    assert {config.math for config in wide if hasattr(config, "math")} == {"3xtf32"}
    with pytest.raises(CutlassError, match="Unknown option 'profile_al'"):
        plans(dense(), profile_al=True)


def test_another_gpus_entry_is_neither_used_in_silence_nor_lost(gpu, plans, log):
    plans(dense())
    first, gpu.name = log.read_text(), "Other GPU"
    with pytest.warns(UserWarning, match="timings from Mock GPU"):
        plans(dense())
    assert log.read_text().startswith(first)
    assert json.loads(log.read_text().splitlines()[-1])["gpu"] == "Other GPU"


def entry(key):
    timings = Timing(HopperGemm(64, 64, "single", 4), 2.5, 1), Timing(AnyGemm(), math.inf, math.inf)
    return Entry("dense", key, "GPU", timings, {"HopperGemm": HopperGemm.version})


def test_a_torn_line_costs_no_other_entry(log):
    log.write_text(f"\ufeff{entry('a').to_line()}\r\n{entry('b').to_line()[:40]}")
    with pytest.warns(UserWarning, match="Line 2"):
        TuningLog(log).add(entry("c"))
        found = TuningLog(log)
    assert [found.find(key, "GPU") for key in "abc"] == [entry("a"), None, entry("c")]


def test_timings_of_older_kernels_only_give_a_shortlist(gpu, plans, log):
    kernels, configs = ranked(dense())
    estimated = estimates(workloads_of(dense())[0], Options(90))
    unlikely = max((c for c in configs if estimated[c] < 3), key=estimated.get)
    gpu.alone[kernels[5]] = 9
    plans(dense())
    timed = json.loads(log.read_text())
    assert unlikely not in [t.config for t in Entry.from_line(log.read_text()).timings]
    timings = [{"us": 1, "slowdown": 1, **unlikely.to_json()}]
    old = json.dumps(timed | {"version": 1, "kernels": 1, "timings": timings})

    for us, best in ((8, unlikely), (10, configs[5])):
        log.write_text(old)
        assert plans(dense(), tune=False)[0].configs == (unlikely,)
        gpu.alone[kernels[configs.index(unlikely)]] = us
        assert plans(dense())[0].configs == plans(dense(), tune=False)[0].configs == (best,)
        assert log.read_text().startswith(old)


def test_a_new_version_of_one_family_outdates_only_the_entries_that_it_serves(
    gpu, plans, log, monkeypatch
):
    mods = dense(), program(op.nn.attention, *[(2, 64, 2, 64)] * 3)
    for mod in mods:
        plans(mod)
    monkeypatch.setattr(HopperGemm, "version", HopperGemm.version + 1)
    for mod in mods:
        plans(mod)
    workloads = [json.loads(line)["workload"].split()[0] for line in log.read_text().splitlines()]
    assert workloads == ["dense", "attention", "dense"]


def test_quantize_is_in_the_key_of_the_products_that_it_changes():
    eight = [(64, 64, "float8_e4m3fn")] * 2
    mods = dense(), program(lambda x, w: op.linear(x, w, out_dtype="float16"), *eight)
    options = Options(90), Options(90, quantize="float8")
    assert [len({key_of(workloads_of(mod)[0], each) for each in options}) for mod in mods] == [1, 2]


@pytest.mark.parametrize("text", ["notes", '{"version": "1.0", "truncation": null}\n'])
def test_another_file_is_not_taken_for_a_log(log, text):
    log.write_text(text)
    with pytest.raises(CutlassError, match="not a tuning log"):
        TuningLog(log)


def test_a_log_with_its_keys_reordered_opens(log):
    log.write_text(json.dumps(json.loads(entry("a").to_line()), sort_keys=True))
    assert TuningLog(log).find("a", "GPU") == entry("a")


@pytest.mark.parametrize("first", [entry("a").to_line()[50:], '{"ver', "\0" * 99], ids=range(3))
def test_a_log_with_its_first_line_torn_opens(log, first):
    log.write_text(f"{first}\n{entry('b').to_line()}\n")
    with pytest.warns(UserWarning, match="Line 1"):
        assert TuningLog(log).find("b", "GPU") == entry("b")


def test_a_log_whose_only_line_is_torn_takes_more(log):
    log.write_text(entry("a").to_line()[:70])
    with pytest.warns(UserWarning, match="Line 1"):
        TuningLog(log).add(entry("b"))
        assert TuningLog(log).find("b", "GPU") == entry("b")


def test_two_processes_write_one_log(log):
    def write(name):
        for number in range(100):
            TuningLog(log).add(entry(f"{name}{number}"))

    writers = [multiprocessing.get_context("fork").Process(target=write, args=n) for n in "ab"]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()
    found = TuningLog(log)
    assert all(found.find(f"{name}{number}", "GPU") for name in "ab" for number in range(100))


def test_a_candidates_stored_moments_are_compared_too(gpu, log):
    def block(x, first, second, gain, shift):
        normed = op.nn.layer_norm(op.linear(x, first), gain, shift, [-1])
        return op.linear(op.linear(normed, second), first) + normed

    mod = program(block, (64, 64), (64, 64), (64, 64), (64,), (64,), num_input=1)
    params = dict.fromkeys(["x1", "x2", "x3", "x4"])
    as_compiled(mod, params, Options.parse({"sm": 90, "log": log, "find_first_valid": True}))
    # One of three GEMMs has two.
    assert gpu.compared["float32"] == 2 * gpu.compared["float16"] / 3 > 0


def attention_layer(log, batch, **options):
    """Whether the layer's projection and its attention run as one kernel, at 128 tokens."""

    def body(x, weight):
        parts, sizes = op.split(op.linear(x, weight), 3, axis=2), [x.ty.shape[0], 128, 16, 64]
        return op.nn.attention(*(op.reshape(parts[n], sizes) for n in range(3)))

    bounds = {"b": (1, 16)} if batch == "b" else None
    mod = program(body, (batch, 128, 1024), (3072, 1024), num_input=1, bounds=bounds)
    compiled = as_compiled(mod, {"x1": None}, Options.parse({"sm": 90, "log": log, **options}))
    return compiled.calls()[0].workload, lambda b: len(compiled.launches("main", {"b": b})) == 1


@pytest.mark.parametrize(("batch", "us"), [(8, 30), (9, 15)])
def test_a_timing_overrules_the_rule_for_fusing(gpu, log, batch, us):
    workload, untimed = attention_layer(log, batch, tune=False)
    gpu.alone[kernel_of(workload, HopperProjectedAttention())] = us  # The parts take 20 to 22.
    assert attention_layer(log, batch)[1](batch) == (us < 20) != untimed(batch)
    gpu.calls.clear()
    assert attention_layer(log, batch)[1](batch) == (us < 20)
    assert not gpu.calls


def test_a_dynamic_build_fuses_by_timing_where_it_has_one_and_by_rule_elsewhere(gpu, log):
    workload, untimed = attention_layer(log, "b", tune=False)
    gpu.alone[kernel_of(workload, HopperProjectedAttention())] = 15
    _, timed = attention_layer(log, "b", sizes=[{"b": 9}])
    assert [untimed(9), timed(9), untimed(11), timed(11)] == [False, True, False, False]


def test_the_cost_model_counts_the_cards_own_multiprocessors(monkeypatch):
    monkeypatch.setattr("tvm_cutlass_byoc.options.gpu_info", lambda: GpuInfo("H100 PCIe", 90, 114))
    (workload,) = workloads_of(dense(1408, 1536, 4096))  # 132 tiles of 128x128.
    smaller, usual = (next(iter(estimates(workload, o))) for o in (Options.parse({}), Options(90)))
    assert Options.parse({}).gpu.multiprocessors == 114
    assert smaller != usual

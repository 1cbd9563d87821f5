"""A small encoder, and what every loaded model must do with it, on a GPU or on the mock of one."""

import gc
import hashlib
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import tvm
from safetensors.numpy import save_file
from tvm import relax

from tvm_cutlass_byoc import CutlassError, compile_model, load
from tvm_cutlass_byoc.runtime.library import open_library

VOCABULARY, WIDTH, MAX_BATCH, MAX_SEQ = 100, 64, 6, 48
MAX_GRAPHS = 128
INTEGERS = (2, "seq"), "int64"


def encoder(symbols=("batch", "seq"), names=("input_ids", "attention_mask")):
    """relu((table[ids] * mask) @ concat(left, right) + bias), and its first position."""
    batch, seq = (relax.Var(name, "int64") for name in symbols)
    inputs = [relax.Var(name, relax.TensorType((batch, seq), "int64")) for name in names]
    params = random_weights(0)
    weights = [relax.Var(name, relax.TensorType(w.shape, "float16")) for name, w in params.items()]
    attrs = {
        "num_input": 2,
        "output_names": ["hidden", "first token"],
        "tir_var_upper_bound": dict(zip(symbols, (MAX_BATCH, MAX_SEQ), strict=True)),
    }
    builder, op = relax.BlockBuilder(), relax.op
    with builder.function("main", [*inputs, *weights], attrs=attrs):
        with builder.dataflow():
            (ids, mask), (table, left, right, bias) = inputs, weights
            x = op.take(table, ids, axis=0) * op.expand_dims(op.astype(mask, "float16"), 2)
            hidden = builder.emit(op.nn.relu(op.matmul(x, op.concat([left, right], axis=1)) + bias))
            first = op.strided_slice(hidden, [1], [0], [1], assume_inbound=True)
            outputs = builder.emit_output(relax.Tuple([hidden, first]))
        builder.emit_func_output(outputs)
    return builder.get(), params


def function(body, **inputs):
    """A module with no weights. The dimension "seq" is dynamic."""
    seq = relax.Var("seq", "int64")
    tensors = [
        relax.Var(name, relax.TensorType([seq if size == "seq" else size for size in shape], dtype))
        for name, (shape, dtype) in inputs.items()
    ]
    is_dynamic = any("seq" in shape for shape, _ in inputs.values())
    attrs = {"tir_var_upper_bound": {"seq": MAX_SEQ}} if is_dynamic else {}
    builder = relax.BlockBuilder()
    with builder.function("main", tensors, attrs):
        with builder.dataflow():
            result = builder.emit_output(body(*tensors))
        builder.emit_func_output(result)
    return builder.get()


def random_weights(seed):
    """Small whole numbers, so that every sum is exact in any order."""
    random = np.random.default_rng(seed)
    shapes = {"table": (VOCABULARY, WIDTH), "left": (WIDTH, 32), "right": (WIDTH, 96), "bias": 128}
    return {name: random.integers(-2, 3, shape).astype("float16") for name, shape in shapes.items()}


def request(batch, seq, seed=0):
    random = np.random.default_rng(seed)
    return random.integers(0, VOCABULARY, (batch, seq)), random.integers(0, 2, (batch, seq))


def expected(ids, mask, seed=0):
    table, left, right, bias = (
        weight.astype("float32") for weight in random_weights(seed).values()
    )
    return np.maximum((table[ids] * mask[..., None]) @ np.hstack([left, right]) + bias, 0)


def to_numpy(tensor):
    if isinstance(tensor, torch.Tensor):
        return tensor.cpu().numpy()
    if hasattr(tensor, "get"):  # CuPy's.
        return tensor.get()
    return tensor.numpy() if hasattr(tensor, "numpy") else np.asarray(tensor)


def assert_right(outputs, ids, mask, seed=0):
    hidden = expected(ids, mask, seed)
    np.testing.assert_array_equal(to_numpy(outputs.hidden), hidden)
    np.testing.assert_array_equal(to_numpy(outputs.first_token), hidden[:, :1])


def with_value(array, value, dtype="int64"):
    changed = array.astype(dtype)
    changed[1, 2] = value
    return changed


IDS, MASK = request(2, 5)
BAD_REQUESTS = {
    "attention_mask is missing": {"input_ids": IDS},
    "no input mask; attention_mask is missing": {"input_ids": IDS, "mask": MASK},
    "no input token_types": {"input_ids": IDS, "attention_mask": MASK, "token_types": MASK},
    "no input extra": {"input_ids": IDS, "attention_mask": MASK, "extra": MASK},
    r"shape \(5,\).*takes \(batch, seq\)": (IDS[0], MASK[0]),
    "seq is 4, but in input_ids it is 5": (IDS, MASK[:, :4]),
    f"seq from 1 to {MAX_SEQ}. Truncate": request(1, MAX_SEQ + 1),
    f"batch from 1 to {MAX_BATCH}. Pad": request(0, 5),
    r"input_ids\[1, 2\] is 100,.*vocabulary.*0 to 99": (with_value(IDS, VOCABULARY), MASK),
    r"input_ids\[1, 2\] is -1,": (with_value(IDS, -1, "int32"), MASK),
    r"input_ids\[1, 2\] is 4294967297,": (with_value(IDS, 2**32 + 1), MASK),
    r"input_ids\[1, 2\] is nan,": (with_value(IDS, np.nan, "float16"), MASK),
    r"attention_mask\[1, 2\] is 0.5, which is no int64": (IDS, with_value(MASK, 0.5, "float32")),
}


class ServingContract:
    """Needs the fixtures `folder` (the compiled encoder) and `on_gpu` (moves a torch tensor)."""

    @pytest.fixture(scope="class")
    @classmethod
    def model(cls, folder):
        return load(folder)

    @pytest.fixture(scope="class")
    @classmethod
    def build(cls, folder, tmp_path_factory):
        """Loads a function of inputs, each given as (shape, dtype). It is compiled once."""
        folders, sm = {}, json.loads((folder / "manifest.json").read_text())["sm"]

        def build(body, **inputs):
            if body.__code__ not in folders:
                mod, path = function(body, **inputs), tmp_path_factory.mktemp("function")
                folders[body.__code__] = compile_model(mod, {}, path, sm, tune=False)
            return load(folders[body.__code__])

        return build

    @pytest.fixture(params=["host", "gpu"])
    def place(self, request, on_gpu):
        return on_gpu if request.param == "gpu" else lambda tensor: tensor.numpy()

    def test_one_build_serves_every_shape_and_outputs_are_never_overwritten(self, model, place):
        shapes = [(1, 1), (MAX_BATCH, MAX_SEQ), (3, 43), (3, 43), (1, 1), (2, 8)]
        requests = [request(*shape, seed) for seed, shape in enumerate(shapes)]
        results = [model(*(place(torch.from_numpy(x)) for x in inputs)) for inputs in requests]
        for outputs, inputs in zip(results, requests, strict=True):
            assert_right(outputs, *inputs)

    def test_outputs_are_of_the_inputs_kind(self, model):
        read_only = np.broadcast_to(MASK[0], MASK.shape)
        for ids, kind in [
            (IDS, np.ndarray),
            (IDS.tolist(), np.ndarray),
            (IDS.astype(">i4"), np.ndarray),
            (tvm.runtime.tensor(IDS), np.ndarray),
            (torch.from_numpy(IDS.T.copy()).T, torch.Tensor),
        ]:
            outputs = model(attention_mask=read_only, input_ids=ids)
            assert isinstance(outputs.hidden, kind)
            assert_right(outputs, IDS, read_only)

    def test_torch_tensors_take_the_last_calls_graph_only_where_it_fits(self, model):
        for seed, shape in enumerate([(2, 5), (2, 5), (5, 2), (5, 2), (2, 5), (1, 10)]):
            inputs = request(*shape, seed)
            assert_right(model(*map(torch.from_numpy, inputs)), *inputs)
        ids, mask = map(torch.from_numpy, inputs)
        for message, bad in {
            "Input input_ids is a Tensor, not": ids.to_sparse(),
            r"shape \(1, 10, 1\)": ids[..., None],
            r"input_ids\[0, \d\] is -1,": torch.full_like(ids, -1),
        }.items():
            with pytest.raises(CutlassError, match=message):
                model(bad, mask)
            assert_right(model(ids, mask), *inputs)

    def test_other_views_of_the_same_memory_are_read_as_they_are(self, model, on_gpu):
        arrays = request(4, 4)
        tensors = [on_gpu(torch.from_numpy(array)) for array in arrays]
        turned = [
            x.T if isinstance(x, torch.Tensor) else on_gpu(torch.from_numpy(array).T)
            for x, array in zip(tensors, arrays, strict=True)
        ]
        for _ in range(2):
            assert_right(model(*tensors), *arrays)
            assert_right(model(*tensors), *arrays)
            assert_right(model(*turned), *(array.T for array in arrays))

    def test_many_tensors_of_uneven_sizes_arrive_whole(self, folder, place, tmp_path):
        counts = [4099, 1, 2048, 7, 70_001, 8]
        inputs = [relax.Var(f"x{n}", relax.TensorType((n,), "int16")) for n in counts]
        builder = relax.BlockBuilder()
        with builder.function("main", inputs):
            builder.emit_func_output([builder.emit(-x) for x in inputs])
        model = load(compile_model(builder.get(), {}, tmp_path, load(folder).manifest.sm))
        arrays = [np.random.default_rng(n).integers(-999, 999, n, "int16") for n in counts]
        outputs = model(*(place(torch.from_numpy(array)) for array in arrays))
        for output, array in zip(outputs, arrays, strict=True):
            np.testing.assert_array_equal(to_numpy(output), -array)

    @pytest.mark.parametrize("dtypes", ["int32 bool", "uint8 float32", "int16 float16"])
    def test_other_dtypes_and_strides_simply_work(self, model, place, dtypes):
        ids, mask = request(9, 9)
        wide = [
            torch.from_numpy(x.astype(t)) for x, t in zip((ids, mask), dtypes.split(), strict=True)
        ]
        for view in (lambda x: x[1:4, 1::2], lambda x: x.T[:5], lambda x: x[1:3]):
            assert_right(model(*(place(view(x)) for x in wide)), view(ids), view(mask))

    @pytest.mark.parametrize("message", BAD_REQUESTS)
    def test_a_bad_request_is_named_and_the_next_is_right(self, model, place, message):
        bad = BAD_REQUESTS[message]
        named = bad if isinstance(bad, dict) else {"input_ids": bad[0], "attention_mask": bad[1]}
        with pytest.raises(CutlassError, match=message):
            model(**{name: place(torch.from_numpy(array)) for name, array in named.items()})
        assert_right(model(IDS, MASK), IDS, MASK)
        model.synchronize()

    @pytest.mark.parametrize(
        "value", [None, "text", [[1], [1, 2]], torch.ones(2, 5, dtype=torch.cfloat)]
    )
    def test_what_is_no_tensor_of_numbers_is_named(self, model, value):
        with pytest.raises(CutlassError, match="Input attention_mask is"):
            model(IDS, value)
        assert_right(model(IDS, MASK), IDS, MASK)

    def test_new_weights_need_no_build(self, folder):
        assert_right(load(folder, weights=random_weights(1))(IDS, MASK), IDS, MASK, seed=1)
        with pytest.raises(CutlassError, match=r"bias is int32 \(128,\), not float16"):
            load(folder, weights={**random_weights(1), "bias": np.zeros(128, "int32")})

    def test_a_fine_tuned_file_in_float32_is_converted(self, folder, tmp_path):
        tuned = {f"encoder.{name}": w.astype("float32") for name, w in random_weights(1).items()}
        save_file(tuned | {"head.bias": np.zeros(3, "float32")}, file := tmp_path / "tuned")
        with pytest.warns(UserWarning, match=r"does not use.*: head\.bias\."):
            assert_right(load(folder, weights=file)(IDS, MASK), IDS, MASK, seed=1)
        save_file(tuned | {"encoder.bias": np.full(128, -7e4, "float32")}, file)
        with pytest.raises(CutlassError, match=r"bias .* 70000, which overflows float16"):
            load(folder, weights=file)

    def test_token_types_that_the_model_lacks_are_ignored(self, model):
        assert_right(model(input_ids=IDS, token_type_ids=MASK, attention_mask=MASK), IDS, MASK)

    def test_token_types_that_the_tokenizer_lacks_are_zeros(self, build, place):
        model = build(lambda ids, types: ids + types, input_ids=INTEGERS, token_type_ids=INTEGERS)
        ids = place(torch.from_numpy(IDS))
        for outputs in (model(input_ids=ids), model(ids), model(ids, token_type_ids=None)):
            np.testing.assert_array_equal(to_numpy(outputs[0]), IDS)
        np.testing.assert_array_equal(model(IDS.tolist())[0], IDS)
        np.testing.assert_array_equal(model(torch.from_numpy(IDS))[0], IDS)
        np.testing.assert_array_equal(model(IDS, token_type_ids=MASK)[0], IDS + MASK)
        with pytest.raises(CutlassError, match="no input token_type_id\\."):
            model(ids, token_type_id=MASK)

    def test_indices_count_from_the_end_of_a_table_as_long_as_the_call(self, build, place):
        def pick(x, index):
            return relax.op.take(x, index, 1, mode="wrap")

        model = build(pick, x=INTEGERS, index=((2,), "int64"))
        for seq in (5, 3):
            x = np.ascontiguousarray(IDS[:, :seq])
            (found,) = model(x, place(torch.tensor([-seq, seq - 1])))
            np.testing.assert_array_equal(to_numpy(found), x[:, [0, -1]])
            for bad in (seq, -seq - 1):
                with pytest.raises(CutlassError, match=f"is {bad},.*{-seq} to {seq - 1}"):
                    model(x, place(torch.tensor([0, bad])))

    @pytest.mark.parametrize("position", [0, 4097, 4098])  # In a vector, and after the last.
    def test_an_output_that_overflows_is_named(self, build, place, position):
        def scale(x):
            scaled = x * relax.const(4, "float16")
            return relax.Tuple([x, scaled, relax.op.astype(scaled, "float32")])

        def call(value, dtype=torch.float16):
            x = torch.ones(4099, dtype=dtype)
            x[position] = value
            outputs = model(place(x))
            model.synchronize()
            return to_numpy(outputs[1])[position]

        model = build(scale, x=((4099,), "float16"))
        for value in (20000, -20000):
            with pytest.raises(CutlassError, match=r"output 'output_1', 'output_2' held.*bfloat16"):
                call(value)
            assert [call(16000), call(1)] == [64000, 4]
        assert np.isnan(call(np.nan))
        assert [call(np.inf), call(-np.inf), call(-3e38, torch.float32)] == [np.inf, *[-np.inf] * 2]
        with pytest.raises(CutlassError, match="output_1"):
            call(20000)
        for value in (7e4, -7e4):
            with pytest.raises(CutlassError, match="input 'x' held a value past 65504"):
                call(value, torch.float32)
        assert call(2, torch.float32) == 8

    def test_no_call_fails_for_the_input_of_another(self, build, on_gpu):
        model = build(lambda x: x * x, x=((8,), "float16"))
        fine, large, special = (torch.full([8], each).half() for each in (3, 300, np.nan))
        for tensor in (special, large, special):
            model(on_gpu(tensor))
        assert model(fine.numpy())[0].tolist() == [9] * 8
        with pytest.raises(CutlassError, match="In this call, the output") as raised:
            model(large.numpy())
        assert np.isposinf(raised.value.outputs[0]).all()
        with pytest.raises(CutlassError, match="In a queued call, the output"):
            model.synchronize()
        model(on_gpu(special))
        model.synchronize()
        model(on_gpu(large))
        with pytest.warns(RuntimeWarning, match="In a queued call"):
            raised = model = None
            gc.collect()

    def test_an_infinity_that_the_model_means_is_no_overflow(self, build):
        def masked(x):
            zero, hidden = (relax.const(each, "float16") for each in (0, -np.inf))
            return relax.Tuple([relax.op.where(x > zero, x * x, hidden), relax.op.log(x * x)])

        model = build(masked, x=((2,), "float16"))
        assert [each.tolist() for each in model(np.float16([0, 1]))] == [[-np.inf, 1], [-np.inf, 0]]
        with pytest.raises(CutlassError, match="output 'output_0', 'output_1' held"):
            model(np.float16([0, 300]))

    @pytest.mark.parametrize("name", ["model.so", "weights.safetensors", "manifest.json"])
    def test_a_git_lfs_pointer_is_named(self, folder, tmp_path, name):
        copy = shutil.copytree(folder, tmp_path / "clone")
        (copy / name).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9")
        with pytest.raises(CutlassError, match=f"{name} is a Git LFS pointer.*git lfs pull"):
            load(copy)

    @pytest.mark.parametrize(
        ("offset", "patch", "message"),
        [(18, b"\x15\x00", "built for the ppc64le CPU"), (4, b"\x01", "does not load.*ELF")],
    )
    def test_a_library_for_another_machine_is_named(self, folder, tmp_path, offset, patch, message):
        copy = shutil.copytree(folder, tmp_path / "copy")
        content = bytearray((copy / "model.so").read_bytes())
        content[offset : offset + len(patch)] = patch
        (copy / "model.so").write_bytes(content)
        manifest = json.loads((copy / "manifest.json").read_text())
        manifest["library_sha256"] = hashlib.sha256(content).hexdigest()
        (copy / "manifest.json").write_text(json.dumps(manifest))
        with pytest.raises(CutlassError, match=message):
            load(copy)

    @pytest.mark.parametrize("name", ["model.so", "weights.safetensors", "manifest.json"])
    def test_a_truncated_file_is_refused_by_name(self, folder, tmp_path, name):
        copy = shutil.copytree(folder, tmp_path / "a copy é")
        (copy / name).write_bytes((copy / name).read_bytes()[:-20])
        with pytest.raises(CutlassError, match=name):
            load(copy)

    def test_a_newer_format_is_refused(self, folder, tmp_path):
        manifest = json.loads((folder / "manifest.json").read_text())
        (tmp_path / "manifest.json").write_text(json.dumps({**manifest, "format_version": 3}))
        with pytest.raises(CutlassError, match=r"format version 3.*Upgrade"):
            load(tmp_path)

    def test_loading_and_dropping_and_new_shapes_leave_memory_flat(self, folder):
        library = open_library(folder / "model.so")
        count_handles = library.get_function("tvm_cutlass_count_handles", query_imports=True)
        gc.collect()
        before, after_sweeps = count_handles(), set()
        for _ in range(2):
            model = load(folder)
            for _ in range(2):
                for index in range(MAX_GRAPHS + 10):
                    model(*request(1 + index % 6, 1 + index // 6))
                after_sweeps.add(count_handles())
            del model
            assert count_handles() == before
        (held,) = after_sweeps
        assert 0 < held - before - 2 * MAX_GRAPHS < 20  # A graph has two handles.

    def serve_from_threads(self, models, serve, threads=8):
        """`models[seed]` has the weights of that seed. `serve` calls one on NumPy inputs."""

        def client(number):
            random = np.random.default_rng(number)
            for step in range(25):
                inputs = request(*random.integers(1, (MAX_BATCH + 1, MAX_SEQ + 1)), seed=step)
                seed = random.integers(len(models))
                assert_right(serve(models[seed], inputs), *inputs, seed)

        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(client, range(threads)))

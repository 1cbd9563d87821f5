"""The runtime's own logic, on a mock of CUDA. test_serving.py runs it on the real one."""

import gc
import sys
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tvm
import tvm_ffi

from tests.support import serving
from tests.support.mock_gpu import DRIVER, control, mock_gpu
from tests.support.serving import IDS, MASK, assert_right
from tvm_cutlass_byoc import CutlassError, compile_model, load
from tvm_cutlass_byoc.runtime import model as runtime
from tvm_cutlass_byoc.runtime import session


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with mock_gpu():
        yield compile_model(*serving.encoder(), tmp_path_factory.mktemp("model"), sm=90, tune=False)


@pytest.fixture
def on_gpu(folder):
    return lambda tensor: control(folder, "on_gpu")(tvm_ffi.from_dlpack(tensor))


class TestOnMock(serving.ServingContract):
    def test_threads_share_a_model(self, model):
        self.serve_from_threads([model], lambda model, inputs: model(*inputs), threads=4)


def test_memory_is_fixed_at_load_the_graphs_are_bounded_and_all_is_freed(folder):
    gc.collect()
    usage = control(folder, "usage")
    before = list(usage())
    model = load(folder)
    model(IDS, MASK)
    loaded = list(usage())
    for index in range(serving.MAX_GRAPHS + 5):
        inputs = serving.request(1 + index % 6, 1 + index // 6)
        assert_right(model(*inputs), *inputs)
    assert list(usage()) == [loaded[0], before[1] + serving.MAX_GRAPHS]
    del model
    assert list(usage()) == before


@pytest.mark.usefixtures("folder")  # It keeps the mock in place.
def test_running_out_of_memory_is_named_and_the_next_call_is_right(tmp_path):
    x = np.arange(1 << 14, dtype="int32")  # Large enough to need a buffer for its upload.
    mod = serving.function(lambda x: -x, x=(x.shape, "int32"))
    folder = compile_model(mod, {}, tmp_path, sm=90, tune=False)
    model, limit = load(folder), control(folder, "limit_memory")
    in_use, _ = control(folder, "usage")()
    for spare, attempt in [(0, lambda: model(x)), (10_000, lambda: load(folder))]:
        limit(in_use + spare)
        with pytest.raises(CutlassError, match="out of memory"):
            attempt()
    limit(2**60)
    np.testing.assert_array_equal(model(x)[0], -x)


class Array:
    """A GPU array of another library. It notes the stream that it is told to make wait."""

    def __init__(self, tensor):
        self.tensor, self.streams = tensor, []

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, *, stream=None):
        self.streams.append(stream)
        return self.tensor.__dlpack__()


class StandardArray(Array):
    def __array_namespace__(self):
        def from_dlpack(tensor):
            assert DRIVER.synchronized
            return StandardArray(tensor)

        return types.SimpleNamespace(from_dlpack=from_dlpack)


@pytest.fixture
def driver():
    DRIVER.__init__()
    yield DRIVER
    DRIVER.__init__()


@pytest.mark.parametrize(("stream", "told"), [(0, 1), (77, 77)])
def test_any_producer_is_told_the_stream_and_gets_finished_outputs_of_its_kind(
    folder, on_gpu, driver, stream, told
):
    model, ids = load(folder), StandardArray(on_gpu(IDS))
    with tvm_ffi.use_raw_stream(tvm.cuda(), stream):
        hidden = model(ids, MASK).hidden
    assert (ids.streams, driver.synchronized, type(hidden)) == ([told], [stream], StandardArray)
    np.testing.assert_array_equal(hidden.tensor.numpy(), serving.expected(IDS, MASK))


def test_a_producer_with_no_importer_gets_finished_tensors_of_tvm(folder, on_gpu, driver):
    assert_right(load(folder)(Array(on_gpu(IDS)), MASK), IDS, MASK)
    assert driver.synchronized == [0]


def test_cupy_is_served_on_its_stream_with_no_wait(folder, on_gpu, driver, monkeypatch):
    cupy = types.SimpleNamespace(
        ndarray=type("ndarray", (Array,), {"__module__": "cupy"}),
        from_dlpack=Array,
        empty=lambda shape, dtype: cupy.ndarray(on_gpu(np.empty(shape, dtype))),
        cuda=types.SimpleNamespace(get_current_stream=lambda: types.SimpleNamespace(ptr=55)),
    )
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    model, ids, other = load(folder), cupy.ndarray(on_gpu(IDS)), Array(on_gpu(MASK))
    assert type(model(ids, MASK).hidden) is cupy.ndarray
    assert (ids.streams, driver.synchronized) == ([55], [])
    model(ids, other)  # The other library may write its array again at once.
    assert (other.streams, driver.synchronized) == ([55], [55])


def test_a_new_shape_inside_a_capture_is_refused_before_any_graph_is_made(folder, driver):
    model, usage = load(folder), control(folder, "usage")
    graphs = usage()[1]
    driver.capturing.add(0)
    with pytest.raises(CutlassError, match="cannot be captured"):
        model(IDS, MASK)
    assert usage()[1] == graphs
    driver.capturing.clear()
    assert_right(model(IDS, MASK), IDS, MASK)


@pytest.mark.parametrize("callers", [None, 100])
def test_a_model_on_another_gpu_leaves_the_threads_context_alone(folder, monkeypatch, callers):
    capture, contexts = session.Session.capture, []

    def noting(*arguments):
        contexts.append(DRIVER.current)
        return capture(*arguments)

    def client():
        DRIVER.current = callers
        model = load(folder, device=1)
        assert DRIVER.current == callers
        assert_right(model(IDS, MASK), IDS, MASK)
        assert DRIVER.current == callers
        del model
        assert DRIVER.current == callers

    monkeypatch.setattr(session.Session, "capture", noting)
    monkeypatch.setattr(tvm, "cuda", lambda _: tvm.cpu())
    with ThreadPoolExecutor(1) as thread:
        thread.submit(client).result()
    assert contexts == [101]


def test_a_host_output_that_overflows_is_named_by_that_call(folder):
    large = {name: np.full_like(w, 100) for name, w in serving.random_weights(0).items()}
    model = load(folder, weights=large)
    with pytest.raises(CutlassError, match="output 'hidden', 'first token' held"):
        model(IDS, np.ones_like(MASK))


def test_a_model_that_is_replaced_as_it_loads_is_not_mixed_with_the_next(
    folder, tmp_path, monkeypatch
):
    compile_model(*serving.encoder(), tmp_path, sm=90, tune=False)
    open_session = runtime.open_session

    def after_a_compile(*arguments):
        monkeypatch.setattr(runtime, "open_session", open_session)
        mod, _ = serving.encoder(names=("ids", "mask"))
        compile_model(mod, serving.random_weights(1), tmp_path, sm=90, tune=False)
        return open_session(*arguments)

    monkeypatch.setattr(runtime, "open_session", after_a_compile)
    assert_right(load(tmp_path)(ids=IDS, mask=MASK), IDS, MASK, seed=1)

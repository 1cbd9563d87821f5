"""The runtime's own logic, on a mock of CUDA. tests/gpu/test_serving.py runs it on the real one."""

import gc

import pytest
import tvm_ffi

from tests.support import serving
from tests.support.mock_gpu import control, mock_gpu
from tests.support.serving import IDS, MASK, assert_right
from tvm_cutlass_byoc import CutlassError, compile_model, load
from tvm_cutlass_byoc.runtime import model as runtime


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


def test_memory_is_fixed_at_load_the_graphs_are_bounded_and_all_is_freed(folder, monkeypatch):
    monkeypatch.setattr(runtime, "MAX_GRAPHS", 3)
    gc.collect()
    usage = control(folder, "usage")
    before = list(usage())
    model = load(folder)
    model(IDS, MASK)
    loaded = list(usage())
    for seq in range(1, 20):
        inputs = serving.request(2, seq)
        assert_right(model(*inputs), *inputs)
    assert list(usage()) == loaded == [loaded[0], before[1] + 3]
    del model
    assert list(usage()) == before


def test_running_out_of_memory_is_named_and_the_next_call_is_right(folder):
    model, limit = load(folder), control(folder, "limit_memory")
    in_use, _ = control(folder, "usage")()
    for spare, attempt in [(0, lambda: model(IDS, MASK)), (10_000, lambda: load(folder))]:
        limit(in_use + spare)
        with pytest.raises(CutlassError, match="out of memory"):
            attempt()
    limit(2**60)
    assert_right(model(IDS, MASK), IDS, MASK)

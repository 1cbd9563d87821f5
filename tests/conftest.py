"""Tests are split by the hardware that they need: cpu/, nvcc/ and gpu/.

Those in kernels/ run on both sides: by NumPy references on a CPU, and by kernels on a GPU.
"""

import gc
import os
import types
from pathlib import Path

import pytest
import tvm

from tvm_cutlass_byoc.codegen.toolchain import cache

TESTS = Path(__file__).parent


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    has_gpu = tvm.cuda().exist
    for item in items:
        folder = item.path.relative_to(TESTS).parts[0]
        if folder in ("nvcc", "gpu"):
            item.add_marker(folder)
        if item.get_closest_marker("gpu") and not has_gpu:
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


def pytest_configure():
    """With a core of its own, a worker gives nvcc one file, and reads CUTLASS's headers once."""
    cores = sorted(os.sched_getaffinity(0))
    if int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 0)) == len(cores):
        number = int(os.environ["PYTEST_XDIST_WORKER"].removeprefix("gw"))
        os.sched_setaffinity(0, [cores[number % len(cores)]])


def pytest_collection_finish():
    """The collector would walk all of PyTorch and transformers again and again."""
    gc.freeze()
    gc.set_threshold(100_000)


@pytest.fixture
def size_checks():
    """A run on the CPU then refuses sizes, as a library does."""
    with tvm.transform.PassContext(config={"tirx.disable_assert": False}):
        yield


@pytest.fixture(scope="module", params=["mock", pytest.param("real", marks=pytest.mark.gpu)])
def device(request, tmp_path_factory):
    """Where PyTorch's tensors are, while models compile and load on a mock of CUDA or on a GPU."""
    if request.param == "real":
        yield "cuda"
        return
    import torch

    from tests.support.mock_gpu import mock_gpu
    from tvm_cutlass_byoc import build_cache

    with mock_gpu(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "is_available", lambda: False)
        # A mock's build must never be taken for a real one, nor outlive its references.
        entries = types.SimpleNamespace(entry_for=_under(tmp_path_factory), using=cache.using)
        patch.setattr(build_cache, "cache", entries)
        yield "cpu"


def _under(tmp_path_factory):
    root = tmp_path_factory.mktemp("builds")
    return lambda ingredients: root / cache.entry_for(ingredients).name

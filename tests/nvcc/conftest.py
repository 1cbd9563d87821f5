import pytest

from tvm_cutlass_byoc.backend import tvm_kernels


@pytest.fixture
def tvm_sources(monkeypatch):
    """The CUDA of TVM's own kernels, for each build that the test makes."""
    sources, compile_fatbin = [], tvm_kernels.compile_fatbin
    monkeypatch.setattr(
        tvm_kernels, "compile_fatbin", lambda x, sm: sources.append(x) or compile_fatbin(x, sm)
    )
    return sources

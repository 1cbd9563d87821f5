"""Runs `compile_model` and `load` with no GPU: the model on llvm, the session on mock_cuda.cc."""

import threading
from contextlib import contextmanager
from pathlib import Path

import pytest
import tvm

from tvm_cutlass_byoc import pipeline
from tvm_cutlass_byoc.backend import library, reference
from tvm_cutlass_byoc.backend.cpu import QUICK_LLVM
from tvm_cutlass_byoc.backend.legalizing import legalize
from tvm_cutlass_byoc.codegen.toolchain import cache, locate, nvcc
from tvm_cutlass_byoc.runtime import context, format_1, model

SOURCE = Path(__file__).with_name("mock_cuda.cc")


class MockDriver(threading.local):
    """What Python asks of libcuda. GPU n has the context 100 + n, and a new thread has none."""

    def __init__(self):
        self.current, self.capturing, self.synchronized = None, set(), []

    def cuDeviceGet(self, index):
        return 0, index

    def cuDevicePrimaryCtxRetain(self, device):
        return 0, 100 + device

    def cuCtxGetCurrent(self):
        return 0, self.current or 0

    def cuCtxSetCurrent(self, handle):
        self.current = handle or None

    def cuStreamIsCapturing(self, stream):
        return 0, stream in self.capturing

    def cuCtxSynchronize(self):
        return self.cuStreamSynchronize(None)

    def cuStreamSynchronize(self, stream):
        self.synchronized.append(stream)
        return (0,)


DRIVER = MockDriver()


@contextmanager
def mock_gpu():
    class RecordingMachine(format_1.VirtualMachine):
        def __init__(self, module, *arguments, **options):
            super().__init__(module, *arguments, **options)
            self.set_instrument(module.get_function("mock_instrument", query_imports=True)())

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pipeline, "_build", _build)
        patch.setattr(library, "compile_session", lambda _: _compile_session())
        patch.setattr(library, "link_object", lambda objects, *_: objects[0])
        patch.setattr(format_1, "VirtualMachine", RecordingMachine)
        patch.setattr(model, "require_gpu", lambda *_: None)
        patch.setattr(model, "load_tvm_cuda", lambda: None)
        patch.setattr(context, "driver", lambda: DRIVER)
        patch.setattr(tvm, "cuda", tvm.cpu)
        yield


def control(folder, name):
    """A function of the mock in a compiled folder: on_gpu, usage or limit_memory."""
    return model.open_library(folder / "model.so").get_function(f"mock_{name}", query_imports=True)


def _build(_, lowered):
    reference.register(lowered.workloads)
    return tvm.compile(legalize()(lowered.mod), QUICK_LLVM)


def _compile_session():
    toolkit = locate.find_nvcc().library("libcudart_static.a").resolve().parents[1]
    includes = [f"-I{folder}" for folder in (*locate.include_dirs(), toolkit / "include")]

    def build(scratch):
        flags = ["-std=c++17", "-c", "-fPIC", "-fno-gnu-unique", "-fvisibility=hidden", "-w"]
        nvcc.run_host_tool("g++", *flags, *includes, SOURCE, "-o", scratch / "mock.o")
        return scratch / "mock.o"

    sources = [SOURCE, *sorted((locate.PACKAGE_ROOT / "runtime/native").glob("*.*"))]
    return cache.fetch(cache.entry_for([path.read_text() for path in sources]), build)

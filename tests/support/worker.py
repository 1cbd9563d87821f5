"""For the other processes that tests start: Ray's workers, and TVM's servers."""

import os
import pickle
from contextlib import ExitStack
from pathlib import Path

# On PYTHONPATH, it hides PyTorch, which would double the time that TVM takes to import.
NO_PYTORCH = str(Path(__file__).with_name("no_pytorch"))
WORKLOADS = "MOCK_WORKLOADS"  # The variable that names a file of a mock build's workloads.
_for_ever = ExitStack()


def mock_gpu_in_actors():
    """The mock waits for the first `load`, since most workers never make one."""
    import tvm_cutlass_byoc

    def load(folder):
        from tests.support.mock_gpu import mock_gpu
        from tvm_cutlass_byoc.backend import reference
        from tvm_cutlass_byoc.runtime import model

        _for_ever.enter_context(mock_gpu())
        reference.register(pickle.loads(Path(os.environ[WORKLOADS]).read_bytes()))
        return model.load(folder)

    tvm_cutlass_byoc.load = load

"""Sets a worker of Ray's up for a model that another process compiled on the mock of CUDA."""

import os
import pickle
from contextlib import ExitStack
from pathlib import Path

WORKLOADS = "MOCK_WORKLOADS"  # The variable that names a file of that model's workloads.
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

"""Tests are split by the hardware that they need: cpu/, nvcc/ and gpu/.

Those in kernels/ run on both sides: by NumPy references on a CPU, and by kernels on a GPU.
"""

from pathlib import Path

import pytest
import tvm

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

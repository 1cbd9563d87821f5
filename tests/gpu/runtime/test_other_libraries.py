"""CuPy and JAX, whose streams are their own."""

import os

import numpy as np
import pytest
from tvm import relax

from tests.support import serving
from tests.support.serving import IDS, MASK, assert_right
from tvm_cutlass_byoc import compile_model, load
from zoo.programs import program

SIZE, CALLS = 4096, 1000
EXPECTED = np.broadcast_to(np.arange(1, CALLS + 1)[:, None], (CALLS, 8))


@pytest.fixture(scope="module")
def slow_identity(tmp_path_factory):
    """It takes some milliseconds, and has no input to check, so nothing else makes a call wait."""

    def layers(x, weight):
        for _ in range(12):
            x = relax.op.nn.relu(relax.op.linear(x, weight))
        return x

    mod = program(layers, (SIZE, SIZE), (SIZE, SIZE), num_input=1)
    params = {"x1": np.eye(SIZE, dtype="float16")}
    return load(compile_model(mod, params, tmp_path_factory.mktemp("identity"), tune=False))


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return load(compile_model(*serving.encoder(), tmp_path_factory.mktemp("encoder"), tune=False))


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.fixture
def jax():
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("needs JAX's CUDA plugin")
    return jax


def test_cupy_reads_and_refills_at_once_on_its_own_stream(cupy, slow_identity):
    with cupy.cuda.Stream(non_blocking=True):
        x, found = cupy.empty((SIZE, SIZE), "float16"), cupy.zeros((CALLS, 8), "float16")
        for call in range(CALLS):
            x.fill(call + 1)
            (output,) = slow_identity(x)
            x.fill(0)
            found[call] = output[-1, -8:]
        assert isinstance(output, cupy.ndarray)
        np.testing.assert_array_equal(found.get(), EXPECTED)


def test_jax_reads_and_refills_at_once(jax, slow_identity):
    refill = jax.jit(lambda x: x + 1, donate_argnums=0)
    read = jax.jit(lambda output: output[-1, -8:])
    x, found = jax.numpy.ones((SIZE, SIZE), "float16"), []
    for _ in range(CALLS):
        (output,) = slow_identity(x)
        x = refill(x)
        found.append(read(output))
    assert isinstance(output, jax.Array)
    np.testing.assert_array_equal(np.stack(jax.device_get(found)), EXPECTED)


def test_cupy_arrays_may_be_strided_managed_or_mixed_with_pytorchs(cupy, encoder):
    torch = pytest.importorskip("torch")
    reversed_ids = cupy.asarray(IDS[:, ::-1].copy())[:, ::-1]
    assert_right(encoder(reversed_ids, MASK), IDS, MASK)
    with cupy.cuda.Stream(non_blocking=True):
        outputs = encoder(cupy.asarray(IDS), torch.from_numpy(MASK).cuda())
    assert isinstance(outputs.hidden, torch.Tensor)
    assert_right(outputs, IDS, MASK)
    with cupy.cuda.using_allocator(cupy.cuda.malloc_managed):
        outputs = encoder(cupy.asarray(IDS), cupy.asarray(MASK))
    assert isinstance(outputs.hidden, cupy.ndarray)
    assert_right(outputs, IDS, MASK)


def test_jax_arrays_come_back_on_their_own_device(jax, encoder):
    for device in (jax.devices("gpu")[0], jax.devices("cpu")[0]):
        outputs = encoder(jax.device_put(IDS.astype("int32"), device), MASK)
        assert outputs.hidden.devices() == {device}
        assert_right(outputs, IDS, MASK)

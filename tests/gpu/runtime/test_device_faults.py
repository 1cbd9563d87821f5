"""Faults of other offload systems that only a GPU can show."""

import numpy as np
import pytest
import torch
import tvm
import tvm_ffi
from tvm import relax
from tvm.relax import op

from tvm_cutlass_byoc import build_cutlass_kernels, partition_for_cutlass
from tvm_cutlass_byoc.cli.bench.engines import in_cuda_graph
from tvm_cutlass_byoc.options import Options
from zoo.programs import on_gpu, program


def ones(*shape):
    return torch.ones(shape, dtype=torch.float16, device="cuda")


def on_torch(mod, **options):
    main = on_gpu(partition_for_cutlass(mod), **options).machine["main"]

    def run(*tensors):
        with tvm_ffi.use_raw_stream(tvm.cuda(), torch.cuda.current_stream().cuda_stream):
            return torch.from_dlpack(main(*map(tvm_ffi.from_dlpack, tensors)))

    return run


@pytest.mark.parametrize("options", [{}, {"sm": 80}])
def test_offsets_pass_32_bits(options):
    a = ones(524416, 8)
    a[-1] = 2
    found = on_torch(program(op.matmul, a.shape, (8, 4096)), **options)(a, ones(8, 4096))
    assert (found[:-1] == 8).all()
    assert (found[-1] == 16).all()


def test_a_misaligned_pointer_is_right_or_refused_and_cuda_goes_on():
    run = on_torch(program(op.matmul, (8, 8), (8, 8)))
    try:
        assert (run(ones(65)[1:].view(8, 8), ones(8, 8)) == 8).all()
    except (ValueError, RuntimeError) as error:
        assert "align" in str(error) or "multiple of" in str(error)
    assert (run(ones(8, 8), ones(8, 8)) == 8).all()


@pytest.mark.parametrize("options", [{}, {"sm": 80}])
def test_split_k_replays_in_a_graph_on_a_side_stream(options):
    run = on_torch(program(op.matmul, (64, 8192), (8192, 64)), split_k_slices=[8], **options)
    a, b = ones(64, 8192), ones(8192, 64)
    replay = in_cuda_graph(lambda: run(a, b))
    for value in (1, 2, 3):
        a.fill_(value)
        assert (replay() == 8192 * value).all()


def test_a_workspace_serves_every_size_and_does_not_leak():
    mod = program(op.matmul, ("s", 4096), (4096, 64), bounds={"s": (1, 512)})
    run, a, b = on_torch(mod, sm=80), ones(512, 4096), ones(4096, 64)
    addresses = set()
    for call in range(1000):
        found = run(a[: (8, 512, 8)[call % 3]], b)
        addresses.add(found.data_ptr())
        assert (found == 4096).all()
    assert len(addresses) <= 6
    with pytest.raises(Exception, match="512"):
        run(ones(513, 4096), b)


def test_two_libraries_each_set_their_kernel_up(tmp_path):
    mod, gpu = partition_for_cutlass(program(op.matmul, (1024, 512), (512, 1024))), tvm.cuda()
    arrays = [tvm.runtime.tensor(np.ones(s, "float16"), gpu) for s in ((1024, 512), (512, 1024))]
    for name in ("first.so", "second.so"):
        library = build_cutlass_kernels(mod, Options.parse({}).sm, tmp_path / name)
        assert (relax.VirtualMachine(library, gpu)["main"](*arrays).numpy() == 512).all()


def test_a_weight_that_the_call_before_writes_is_not_read_early():
    write = on_torch(program(op.matmul, (256, 65536), (65536, 256)))
    read = on_torch(program(op.linear, (8, 256), (256, 256), num_input=1))
    x, b = ones(8, 256), ones(65536, 256) / 65536
    factors = [value * ones(256, 65536) for value in (1, 2, 3, 4)]
    results = [read(x, write(a, b)) for a in factors * 4]
    assert [result.unique().item() for result in results] == [256, 512, 768, 1024] * 4

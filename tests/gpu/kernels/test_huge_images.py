"""Images of more than 2^31 elements, whose offsets need 64 bits."""

import pytest
import torch
import tvm_ffi
from torch.nn import functional as F
from tvm.relax import op

from tvm_cutlass_byoc import partition_for_cutlass
from zoo import programs

IMAGE = (33, 1024, 1024, 64)


@pytest.mark.parametrize("settings", [{}, {"sm": 80}])
@pytest.mark.parametrize(("groups", "layout"), [(1, "OHWI"), (64, "HWOI")])
def test_the_last_image_is_right(groups, layout, settings):
    if torch.cuda.mem_get_info()[0] < 12 << 30:
        pytest.skip("needs 12 GiB of GPU memory")
    x = torch.randn(IMAGE, device="cuda", dtype=torch.half)
    filters = torch.randn(64, 64 // groups, 3, 3, device="cuda", dtype=torch.half) / 8
    stored = filters.permute(*map("OIHW".index, layout)).contiguous()

    def body(x, w):
        return op.nn.conv2d(x, w, 1, 1, 1, groups, data_layout="NHWC", kernel_layout=layout)

    mod = partition_for_cutlass(programs.program(body, IMAGE, tuple(stored.shape)))
    run = programs.on_gpu(mod, **settings).machine["main"]
    found = torch.from_dlpack(run(*map(tvm_ffi.from_dlpack, (x, stored))))[-1]
    expected = F.conv2d(x[-1].permute(2, 0, 1).float(), filters.float(), None, 1, 1, 1, groups)
    torch.testing.assert_close(found.permute(2, 0, 1).float(), expected, rtol=5e-3, atol=2e-2)

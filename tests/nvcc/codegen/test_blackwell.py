"""No Blackwell GPU runs the tests, so its collective kernel is held to its machine code."""

import os
import re
import subprocess

from tests.gpu.kernels.test_collectives import SHAPES, alone, every_source
from tvm_cutlass_byoc.codegen.toolchain.bundles import compile_bundled
from tvm_cutlass_byoc.codegen.units import unit_for
from tvm_cutlass_byoc.kernels import on_trial
from tvm_cutlass_byoc.options import Options
from tvm_cutlass_byoc.runtime.device import pip_cuda_roots


def test_it_multiplies_by_tcgen05_waits_for_the_kernel_before_and_does_not_spill():
    workload, options = alone(every_source, *SHAPES), Options(100, collectives=True)
    widest = on_trial(workload, options)[0]
    (built,) = compile_bundled([unit_for(workload, widest, options).source], 100, threads=1)
    path = os.pathsep.join([*(str(root / "bin") for root in pip_cuda_roots()), *os.get_exec_path()])
    sass = subprocess.check_output(["cuobjdump", "-sass", built], env={"PATH": path}, text=True)
    instructions = re.findall(r"\*/\s+(?:@\S+ )?([A-Z]\w+)", sass)
    assert set(re.findall(r"code for (sm_\w+)", sass)) <= {"sm_100", "sm_100f"}
    assert "UTCHMMA" in instructions
    # CUTLASS's three loading warps each wait, and so does our epilogue.
    assert instructions.count("ACQBULK") == 4
    assert not {"HMMA", "STL", "LDL"} & set(instructions)

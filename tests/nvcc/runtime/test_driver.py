"""NVIDIA's real bindings, over a driver library that only answers."""

import os
import subprocess
import sys

DRIVER = r"""
#include <string.h>
static void* current;
static int succeed() { return 0; }
static int version(int* out) { return *out = 13010, 0; }
static int get(int* out, int index) { return *out = index, index ? 101 : 0; }
static int name(char* out, int, int) { return strcpy(out, "A card"), 0; }
static int attribute(int* out, int kind, int) {
  // An L4's capability, two clocks, bus, L2 and multiprocessors.
  int const values[][2] = {{75, 8}, {76, 9}, {13, 2040000}, {36, 6251000}, {37, 192},
                           {38, 48 << 20}, {16, 58}};
  for (auto [known, value] : values) if (known == kind) *out = value;
  return 0;
}
static int retain(void** out, int) { return *out = &current, 0; }
static int get_current(void** out) { return *out = current, 0; }
static int set_current(void* context) { return current = context, 0; }
static int is_capturing(long stream, int* out) { return *out = stream == 7, 0; }
#define IS(symbol, function) if (!strcmp(asked, #symbol)) *out = (void*)function;
extern "C" int cuGetProcAddress_v2(char const* asked, void** out, int, long, void*) {
  *out = (void*)succeed;
  IS(cuDriverGetVersion, version) IS(cuDeviceGet, get) IS(cuDeviceGetName, name)
  IS(cuDeviceGetAttribute, attribute) IS(cuDevicePrimaryCtxRetain, retain)
  IS(cuCtxGetCurrent, get_current) IS(cuCtxSetCurrent, set_current)
  IS(cuStreamIsCapturing, is_capturing)
  return 0;
}
"""
PROGRAM = """
from tvm_cutlass_byoc.gpus import Card
from tvm_cutlass_byoc.options import Options
from tvm_cutlass_byoc.runtime import context, device

assert Options.parse({}).gpu.card == Card(512, 147, 48) != Options.parse({"sm": 86}).gpu.card
assert device.require_gpu(0, 80, (13, 0)) == device.GpuInfo("A card", 89, 58, Card(512, 147, 48))
assert device.gpu_info(1) is None and device.driver_version() == (13, 1)
assert [context.is_capturing(stream) for stream in (0, 7)] == [False, True]
with context.Context(0):
    assert int(device.driver().cuCtxGetCurrent()[1])
    context.synchronize(0), context.synchronize_device()
"""


def test_each_call_of_the_driver(tmp_path):
    build = ["g++", "-shared", "-fPIC", "-xc++", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(build, input=DRIVER, text=True, check=True)
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    subprocess.run([sys.executable, "-c", PROGRAM], env=environment, check=True)

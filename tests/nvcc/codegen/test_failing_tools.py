"""A compile that is killed leaves no tool running, and a tool that fails is named."""

import os
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from tvm_cutlass_byoc.codegen.toolchain import nvcc
from tvm_cutlass_byoc.errors import CutlassError

RELAY = Path(__file__).parents[2] / "fixtures/relay"
COMMAND = [
    *("-m", "tvm_cutlass_byoc", "compile", RELAY / "bert_fp32.json.gz"),
    *("--params", RELAY / "bert.params", "--no-tune", "-o", "model"),
]
SCRIPT = """
import signal, sys, tvm, tvm_cutlass_byoc as byoc
from tvm import relax
from zoo.programs import program
signal.signal(signal.SIGINT, signal.default_int_handler)
body = relax.op.nn.relu if sys.argv[1] == "own kernel" else relax.op.matmul
mod = byoc.partition_for_cutlass(program(body, *[(64, 64)] * (1 + (body is relax.op.matmul))))
try:
    if sys.argv[1] == "RunCodegen":
        relax.transform.RunCodegen({"cutlass": {"sm": 90}})(mod)
    elif sys.argv[1] == "compile_model":
        byoc.compile_model(program(body, (64, 64), (64, 64)), {}, "model", 90, tune=False)
    else:
        byoc.build_cutlass_kernels(mod, 90, tune=False)
except byoc.CutlassError as error:
    print("CutlassError:", error)
"""


def start(tmp_path, arguments, compiling):
    """Runs Python with an empty cache, and an nvcc that runs the shell command `compiling`."""
    fake = tmp_path / "nvcc"
    fake.write_text(
        f'#!/bin/sh\ncase "$*" in *-O3*) {compiling};; *) echo "release 13.0, V13.0.88";; esac\n'
    )
    fake.chmod(0o755)
    environment = {
        **os.environ,
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        "TVM_CUTLASS_CACHE": str(tmp_path / "cache"),
    }
    command = [sys.executable, *arguments]
    return subprocess.Popen(command, env=environment, cwd=tmp_path, stdout=subprocess.PIPE)


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def within(seconds, condition):
    end = time.monotonic() + seconds
    while not condition() and time.monotonic() < end:
        time.sleep(0.05)
    return condition()


@pytest.mark.parametrize(
    ("arguments", "number", "status"),
    [
        (["-c", SCRIPT, "compile_model"], signal.SIGTERM, -signal.SIGTERM),
        (["-c", SCRIPT, "RunCodegen"], signal.SIGKILL, -signal.SIGKILL),
        (["-c", SCRIPT, "own kernel"], signal.SIGINT, -signal.SIGINT),
        (COMMAND, signal.SIGTERM, 128 + signal.SIGTERM),
    ],
    ids=["script", "killed", "ctrl-c", "command"],
)
def test_nvcc_and_its_children_end_with_the_compile(tmp_path, arguments, number, status):
    with start(tmp_path, arguments, "sleep 100 & wait") as compile:
        python = psutil.Process(compile.pid)

        def sleepers():
            return [each for each in python.children(recursive=True) if each.name() == "sleep"]

        # A whole model's compile builds the runtime's session at the same time.
        at_once = 1 if arguments[-1] in ("RunCodegen", "own kernel") else 2
        assert within(90, lambda: len(sleepers()) >= at_once)
        tools = python.children(recursive=True)
        compile.send_signal(number)
        assert compile.wait(20) == status
    assert within(5, lambda: not any(map(is_running, tools)))


@pytest.mark.parametrize("way", ["RunCodegen", "own kernel"])
def test_a_script_that_only_compiles_gets_nvccs_failure_as_a_cutlass_error(tmp_path, way):
    with start(tmp_path, ["-c", SCRIPT, way], "echo 'cicc error: why'; exit 3") as script:
        printed = script.stdout.read().decode()
    assert printed.startswith("CutlassError: nvcc failed with exit status 3:\ncicc error: why")


def test_a_link_past_the_limit_on_file_sizes_names_it(tmp_path):
    objects, limits = nvcc.compile_objects([""], 90), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with pytest.raises(CutlassError, match=r"ld .*File size limit exceeded.*merged\.o"):
            nvcc.link_object(objects, tmp_path / "merged.o")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_the_linkers_own_line_is_shown_and_not_that_of_its_driver(tmp_path):
    (source := tmp_path / "empty.cc").touch()
    with pytest.raises(CutlassError, match="No such file or directory"):
        nvcc.run_host_tool("g++", "-shared", source, "-o", tmp_path / "missing/library.so")

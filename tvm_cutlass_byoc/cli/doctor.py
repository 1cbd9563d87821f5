"""Check the versions, the compiler and the GPU, and try each family of kernels on that GPU."""

import argparse
import importlib
import tempfile
from importlib import metadata
from pathlib import Path

from ..errors import CutlassError
from ..gpus import GPUS
from ..runtime import device

# With later releases of apache-tvm-ffi, this TVM segfaults in save_json, DLight and MetaSchedule.
PINS = {
    "apache-tvm": ("0.27.0.post1",),
    "apache-tvm-ffi": ("0.1.14.post0", "0.1.14.post1"),
    "nvidia-cutlass": ("4.2.0.0",),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--report",
        action="store_true",
        help="also time each family's GEMM, and a small BERT beside PyTorch, for a page to send us",
    )
    parser.epilog = (
        "The exit status is 1 if this machine cannot compile, or if a kernel is wrong on its GPU. "
        "A GPU is needed only to run."
    )


def run(arguments: argparse.Namespace) -> int:
    checks = {
        "versions": _versions,
        "TVM": _tvm,
        "nvcc": _nvcc,
        "GPU": _gpu,
        "extras": _extras,
    }
    failed = set()
    for name, check in checks.items():
        try:
            finding = check()
        except (CutlassError, ImportError) as error:
            finding = str(error)
            failed.add(name)
        _print(name, name not in failed, finding)
    if failed <= {"extras"} and not _kernels_are_right(arguments.report):
        return 1
    return int(bool(failed - {"GPU", "extras"}))


def _print(name: str, is_right: bool, finding: str) -> None:
    """The page may be sent to others, so it leaves out the user's name."""
    finding = finding.replace(f"{Path.home()}/", "~/")
    print(f"{'ok' if is_right else 'no'}  {name:9} {finding}", flush=True)


def _kernels_are_right(is_report: bool) -> bool:
    from . import probes

    sm, verdicts = device.require_gpu(0).sm, []
    sections = {"kernel": probes.try_all(probes.probes_for(sm), sm)}
    if is_report:
        from . import card_report

        sections |= {"GEMM": card_report.gemms(sm), "BERT": card_report.bert(sm)}
    for name, findings in sections.items():
        try:
            for is_right, finding in findings:
                _print(name, is_right, finding)
                verdicts.append(is_right)
        except (CutlassError, ImportError) as error:
            _print(name, False, f"It could not be run. {error}")
            verdicts.append(name == "BERT")  # Only the BERT needs PyTorch, which is an extra.
    return all(verdicts)


def _installed(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def _versions() -> str:
    if wrong := {name: known[-1] for name, known in PINS.items() if _installed(name) not in known}:
        found = ", ".join(f"{name} is {_installed(name) or 'missing'}" for name in wrong)
        pins = " ".join(f"{name}=={pin}" for name, pin in wrong.items())
        raise CutlassError(f"{found}. Other versions crash or do not build: `pip install {pins}`.")
    return ", ".join(f"{name} {_installed(name)}" for name in PINS)


def _tvm() -> str:
    if importlib.import_module("tvm.base")._RUNTIME_ONLY:
        raise CutlassError(
            "Only TVM's runtime loads, which runs models but compiles none. "
            "Unset TVM_USE_RUNTIME_LIB, or install apache-tvm again."
        )
    return "the compiler and the runtime load"


def _nvcc() -> str:
    from ..codegen.toolchain import cache, locate, nvcc

    gpu = device.gpu_info()
    sm = gpu.sm if gpu and gpu.sm in GPUS else 90
    found = locate.find_nvcc(sm)
    probe = "#include <cutlass/version.h>\n__global__ void probe() {}\n"
    with cache.using(), tempfile.TemporaryDirectory() as scratch:
        nvcc.link_object(nvcc.compile_objects([probe], sm), Path(scratch, "probe.o"), sm)
    version = ".".join(map(str, found.version))
    kept = f"{cache.cache_dir()}, of up to {cache.size_limit() / 2**30:g} GiB"
    return f"{version} at {found.path} builds a kernel; the cache is {kept}"


def _gpu() -> str:
    gpu = device.require_gpu(0)
    if gpu.sm < 80:
        raise CutlassError(f"{gpu.name} is sm_{gpu.sm}. Use an Ampere GPU (sm_80) or a later one.")
    importlib.import_module("tvm")
    device.load_tvm_cuda()
    cuda = ".".join(map(str, device.driver_version() or ()))
    card = f"{gpu.name}, sm_{gpu.sm}, {gpu.multiprocessors} SMs"
    if speeds := gpu.speeds:
        card += f", {speeds.l2_mib} MiB of L2, {speeds.bandwidth} bytes of memory a cycle"
    return f"{card}; the driver supports CUDA {cuda}"


def _extras() -> str:
    versions = {name: _installed(name) for name in ("torch", "transformers", "onnx")}
    found = ", ".join(f"{name} {version or 'missing'}" for name, version in versions.items())
    if None in versions.values():
        raise CutlassError(f"{found}. To import models, add the huggingface or the onnx extra.")
    return found

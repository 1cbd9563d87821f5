import ctypes
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import tvm_ffi

from tvm_cutlass_byoc.codegen.toolchain import cache, locate, nvcc, processes
from tvm_cutlass_byoc.codegen.toolchain.bundles import compile_bundled
from tvm_cutlass_byoc.errors import CutlassError


def exporting(name, value):
    return f"""
__global__ void kernel_{name}() {{}}
extern "C" int __tvm_ffi_{name}(void*, void*, int, long long* result) {{
  result[0] = 1, result[1] = {value};  // An integer, as tvm-ffi lays it out.
  return 0;
}}"""


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TVM_CUTLASS_CACHE", str(tmp_path / 'a $cache "é"'))


@pytest.fixture
def nvcc_runs(monkeypatch):
    runs, run = [], processes.run

    def counting(command, **options):
        if "-O3" in command:
            runs.append(command)
        return run(command, **options)

    monkeypatch.setattr(processes, "run", counting)
    return runs


def test_objects_link_into_a_library_that_exports_only_its_functions(tmp_path, nvcc_runs):
    sources = [exporting("one", 1), exporting("two", 2), exporting("one", 1)]
    library = nvcc.link_shared(nvcc.compile_objects(sources, 90), tmp_path / "both.so")
    module = tvm_ffi.load_module(library)
    assert (module.one(), module.two(), len(nvcc_runs)) == (1, 2, 2)
    symbols = subprocess.check_output(["nm", "-D", "--defined-only", library], text=True)
    assert re.findall(r" T (\w+)", symbols) == ["__tvm_ffi_one", "__tvm_ffi_two"]


def test_an_ampere_build_knows_its_sm_and_exports_plain_c_functions(tmp_path):
    source = 'extern "C" int built_for() { return TVM_CUTLASS_SM; }'
    library = nvcc.link_shared(nvcc.compile_objects([source], 86), tmp_path / "c.so")
    assert ctypes.CDLL(library).built_for() == 86


def test_concurrent_compiles_share_one_run_and_a_corrupt_entry_is_rebuilt(nvcc_runs):
    def compile_one(_=None):
        return nvcc.compile_objects([exporting("one", 1)], 80)[0]

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(compile_one, range(2))
    assert (first, len(nvcc_runs)) == (second, 1)
    size = first.stat().st_size
    first.write_bytes(first.read_bytes()[:100])
    assert (compile_one().stat().st_size, len(nvcc_runs)) == (size, 2)


def test_only_the_kernels_that_the_cache_lacks_are_compiled(tmp_path, nvcc_runs):
    def values_of(*numbers):
        sources = [exporting(f"k{number}", number) for number in numbers]
        objects = compile_bundled(sources, 80, threads=1)
        module = tvm_ffi.load_module(nvcc.link_shared(objects, tmp_path / f"{numbers}.so"))
        assert [module[f"k{number}"]() for number in numbers] == list(numbers)
        return objects

    (first,) = values_of(1, 2, 3)
    assert (values_of(3, 1), len(nvcc_runs)) == ([first], 1)
    old, new = values_of(2, 4, 5)
    assert (old, "k2" in next(new.parent.glob("*.cu")).read_text()) == (first, False)
    shutil.rmtree(first.parent)
    for reference in cache.cache_dir().glob("*/*/held-by"):
        reference.write_text(reference.read_text().replace(new.parent.name, ""))
    assert (len(values_of(1, 4)), len(nvcc_runs)) == (1, 3)
    assert (len(values_of(1, 4)), len(nvcc_runs)) == (1, 3)


def test_no_bundle_outlives_a_change_to_another_kernels_header(tmp_path, monkeypatch):
    monkeypatch.setattr(nvcc, "PACKAGE_ROOT", tmp_path)
    (header := tmp_path / "kernels/family/value.cuh").parent.mkdir(parents=True)
    one, other = exporting("one", 1), f'#include "{header}"' + exporting("other", "VALUE")
    for value in (2, 3):
        header.write_text(f"#define VALUE {value}")
        objects = compile_bundled([one, other], 80, threads=1)
        assert (
            tvm_ffi.load_module(nvcc.link_shared(objects, tmp_path / f"{value}.so")).other()
            == value
        )


def test_a_header_that_is_included_indirectly_is_part_of_the_key(tmp_path, monkeypatch):
    monkeypatch.setattr(nvcc, "PACKAGE_ROOT", tmp_path)
    (tmp_path / "kernels").mkdir()
    (tmp_path / "kernels/outer.cuh").write_text('#include "inner.cuh"')

    def entry(inner, unrelated):
        (tmp_path / "kernels/inner.cuh").write_text(inner)
        (tmp_path / "kernels/unrelated.cuh").write_text(unrelated)
        return nvcc._entry(locate.find_nvcc(), '#include "kernels/outer.cuh"', ())

    assert entry("a", "a") == entry("a", "b") != entry("b", "b")


def test_a_failure_shows_the_first_error_and_keeps_the_source():
    source = "#warning early\nint f() { return first; }\n\n\n\n\nint g() { return second; }\n"
    with pytest.raises(CutlassError, match='"first" is undefined') as caught:
        nvcc.compile_objects([source], 90)
    assert "second" not in str(caught.value)
    assert Path(re.search(r"kept in (.*\.cu)", str(caught.value))[1]).read_text() == source


def test_a_full_disk_caches_nothing(monkeypatch):
    usage = shutil.disk_usage("/")._replace(free=0)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(CutlassError, match=r"No space left.*TVM_CUTLASS_CACHE"):
        nvcc.compile_objects([""], 90)
    assert not list(cache.cache_dir().rglob("product-*"))


def test_a_missing_nvcc_is_named_with_the_remedy(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_HOME", raising=False)
    monkeypatch.setattr(locate, "pip_cuda_roots", list)
    with pytest.raises(CutlassError, match=r"nvcc.*not found.*\[nvcc\]"):
        nvcc.compile_objects([""], 90)


def test_an_nvcc_that_is_too_old_is_passed_over_or_named(tmp_path, monkeypatch):
    usable, old = locate.find_nvcc(), tmp_path / "nvcc"
    old.write_text("#!/bin/sh\necho 'Cuda compilation tools, release 12.4, V12.4.131'\n")
    old.chmod(0o755)
    monkeypatch.delenv("CUDA_HOME", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(locate, "pip_cuda_roots", lambda: [usable.path.parents[1]])
    assert locate.find_nvcc() == usable
    monkeypatch.setattr(locate, "pip_cuda_roots", list)
    with pytest.raises(
        CutlassError, match=r"nvcc 12\.5 or later: .*is version 12\.4\.131.*\[nvcc\]"
    ):
        locate.find_nvcc()


@pytest.mark.parametrize(
    ("sm", "too_old", "needed"),
    [
        (100, "12.6", "12.8"),
        (120, "12.6", "12.8"),
        (103, "12.8", "12.9"),
        (121, "12.8", "12.9"),
        (110, "12.9", "13.0"),
    ],
)
def test_each_gpu_gets_an_nvcc_that_knows_it(sm, too_old, needed, tmp_path, monkeypatch):
    old, new = tmp_path / "nvcc", tmp_path / "cuda/bin/nvcc"
    new.parent.mkdir(parents=True)
    for path, version in ((old, too_old), (new, needed)):
        path.write_text(f"#!/bin/sh\necho 'release {version}, V{version}.1'\n")
        path.chmod(0o755)
    (tmp_path / "g++").symlink_to(shutil.which("g++"))
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "cuda"))
    monkeypatch.setattr(locate, "pip_cuda_roots", list)
    assert (locate.find_nvcc(90).path, locate.find_nvcc(sm).path) == (old, new)
    monkeypatch.delenv("CUDA_HOME")
    with pytest.raises(CutlassError, match=rf"sm_{sm} needs nvcc {needed} or later: .*{too_old}"):
        nvcc.compile_objects([""], sm)


def test_a_cache_that_cannot_even_be_searched_is_named(tmp_path, monkeypatch):
    # A long name fails where a missing permission does, and for root too.
    monkeypatch.setenv("TVM_CUTLASS_CACHE", str(tmp_path / ("x" * 300)))
    with pytest.raises(CutlassError, match=r"kernel cache.*TVM_CUTLASS_CACHE"):
        nvcc.compile_objects([""], 90)

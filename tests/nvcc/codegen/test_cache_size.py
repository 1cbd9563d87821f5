"""The cache keeps to its size, least recently used first."""

import os
import subprocess
import sys
import time

import pytest
from tvm.relax import op

from tvm_cutlass_byoc import CutlassError, compile_model
from tvm_cutlass_byoc.cli import main
from tvm_cutlass_byoc.codegen.toolchain import cache
from zoo.programs import program

HOLDER = """
import sys
from tvm_cutlass_byoc.codegen.toolchain import cache
with cache.using():
    print(cache.lookup(cache.entry_for(["a"])), flush=True)
    sys.stdin.read()
"""


@pytest.fixture(autouse=True)
def room_for_three(tmp_path, monkeypatch):
    monkeypatch.setenv("TVM_CUTLASS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("TVM_CUTLASS_CACHE_GIB", str(3500 / 2**30))


def use(*names):
    """One compile, which finds or makes an entry of 1,000 bytes for each name."""

    def build(scratch):
        (scratch / "out.o").write_bytes(bytes(1000))
        return scratch / "out.o"

    time.sleep(0.02)  # The times of files are coarse.
    with cache.using():
        for name in names:
            cache.fetch(cache.entry_for([name]), build)
    time.sleep(0.02)


def kept():
    return "".join(name for name in "abcdefg" if cache.entry_for([name]).exists())


def test_the_least_recently_used_entry_goes_first():
    for name in "abcad":
        use(name)
    assert kept() == "acd"


def test_a_compile_larger_than_the_cache_keeps_its_entries_until_the_next():
    use(*"abcde")
    assert kept() == "abcde"
    use("f")
    assert len(kept()) == 3 and "f" in kept()


def test_a_build_is_evicted_with_its_lock_and_no_log_is():
    folder = cache.entry_for(["g"])
    with cache.using(folder):
        (folder / "embedding").mkdir(parents=True)
        (folder / "embedding/tokenizer.json").write_bytes(bytes(2000))
        folder.with_suffix(".lock").touch()
    logs = [cache.cache_dir() / "tuning.jsonl", folder.with_name("mine.jsonl")]
    for log in logs:
        log.write_bytes(bytes(10_000))
        os.utime(log, (0, 0))
    use("a")
    with cache.using(folder):
        assert folder.exists()
    use("b")
    assert kept() == "bg"
    use("c")
    assert (kept(), folder.with_suffix(".lock").exists()) == ("bc", False)
    assert [log.stat().st_size for log in logs] == [10_000, 10_000]


def test_an_entry_stays_while_another_process_uses_it_and_goes_once_that_is_killed():
    use("a")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLDER], **pipes) as holder:
        assert b"product" in holder.stdout.readline()
        for name in "bcd":
            use(name)
        assert "a" in kept()
        holder.kill()
    use("e")
    assert kept() == "cde"


def test_a_model_compiles_in_a_cache_of_no_size_and_evicts_the_rest(tmp_path, monkeypatch):
    use("a")
    monkeypatch.setenv("TVM_CUTLASS_CACHE_GIB", "0")
    folder = compile_model(program(op.nn.relu, (8,)), {}, tmp_path / "model", 90, tune=False)
    assert ((folder / "model.so").exists(), kept()) == (True, "")


@pytest.mark.parametrize("size", ["5G", "-1", "nan"])
def test_a_size_that_is_no_number_is_named(size, monkeypatch):
    monkeypatch.setenv("TVM_CUTLASS_CACHE_GIB", size)
    with pytest.raises(CutlassError, match=f"TVM_CUTLASS_CACHE_GIB is '{size}'"):
        use("a")


def test_the_command_shows_the_cache_and_prunes_what_is_not_in_use(capsys):
    assert (main(["cache"]), "holds 0 entries" in capsys.readouterr().out) == (0, True)
    for name in "abc":
        use(name)
    (log := cache.cache_dir() / "tuning.jsonl").write_text("{}")
    assert main(["cache", "--prune", str(2500 / 2**30)]) == 0
    assert (kept(), "Removed 1 entries" in capsys.readouterr().out) == ("bc", True)
    with cache.using(cache.entry_for(["b"])):
        assert (main(["cache", "--prune"]), kept()) == (0, "b")
    assert (main(["cache", "--prune"]), kept(), log.exists()) == (0, "", True)
    assert main(["cache", "--prune", "all"]) == 2

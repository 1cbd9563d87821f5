"""A compile replaces the model in its folder in one step, and nothing else."""

import contextlib
import errno
import itertools
import json
import os
import signal
import sys

import pytest

from tvm_cutlass_byoc import CutlassError
from tvm_cutlass_byoc.runtime.folder import replacing
from tvm_cutlass_byoc.runtime.manifest import Manifest

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")

CHANGES = {"os.link", "os.mkdir", "os.remove", "os.rename", "os.rmdir", "os.symlink"}
EXTRAS = {"old": ["tokenizer/vocabulary", "gone/old"], "new": ["tokenizer/vocabulary", "added/new"]}


def publish(folder, version, extras=None):
    with replacing(folder) as draft:
        for name in ("model.so", "weights.safetensors", *(extras or EXTRAS.get(version, ()))):
            (draft / name).parent.mkdir(exist_ok=True)
            (draft / name).write_text(version)
        Manifest(90, version, {}, (), (), ()).write(draft)


def contents(folder):
    """What a reader finds by each visible name."""
    paths = {str(path.relative_to(folder)): path for path in folder.rglob("*") if path.is_file()}
    found = {name: path.read_text() for name, path in paths.items() if not name.startswith(".")}
    if "manifest.json" in found:
        found["manifest.json"] = json.loads(found["manifest.json"])["library_sha256"]
    return found


def model(version):
    names = ["model.so", "weights.safetensors", "manifest.json", *EXTRAS.get(version, ())]
    return dict.fromkeys(names, version)


def assert_plain(folder):
    assert not [p for p in folder.rglob("*") if p.is_symlink() or p.name.startswith(".")]


def stopped_at(step, how, folder):
    """Whether a compile was stopped before that system call. A neighbour writes before each."""
    if pid := os.fork():
        return os.waitpid(pid, 0)[1] != 0
    steps, is_writing = itertools.count(), []

    def before(event, _):
        if event in CHANGES and not is_writing:
            is_writing.append(True)
            (folder / f"note {(number := next(steps))}").write_text("mine")
            if number == step:
                os.kill(os.getpid(), how)
            is_writing.clear()

    try:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.addaudithook(before)
        publish(folder, "new")
        os._exit(0)
    finally:
        os._exit(1)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT], ids=["kill", "ctrl-c"])
def test_a_recompile_stopped_at_any_step_leaves_one_whole_model_and_every_other_file(
    tmp_path, how, monkeypatch
):
    monkeypatch.setattr(os, "fsync", lambda _: None)  # It is slow, and only a power cut needs it.
    seen = []
    for step in itertools.count():
        publish(folder := tmp_path / str(step), "old")
        (folder / "tokenizer/mine").write_text("mine")
        folder.chmod(0o710)
        before = folder.stat().st_ino, folder.stat().st_mode
        was_stopped = stopped_at(step, how, folder)
        found = contents(folder)
        notes = [f"note {n}" for n in range(step + was_stopped)]
        others = dict.fromkeys(["tokenizer/mine", *notes], "mine")
        others |= {name: "mine" for name in found if name.startswith("note")}
        seen.append(found["manifest.json"])
        assert found == model(seen[-1]) | others
        publish(folder, "third")
        assert contents(folder) == model("third") | others
        assert (folder.stat().st_ino, folder.stat().st_mode) == before
        assert_plain(folder)
        if not was_stopped:
            break
    assert [version for version, _ in itertools.groupby(seen)] == ["old", "new"]
    assert len(list(tmp_path.iterdir())) == len(seen) > 20


def test_a_failed_first_compile_leaves_nothing(tmp_path):
    with pytest.raises(KeyboardInterrupt), replacing(tmp_path / "model") as draft:
        (draft / "manifest.json").write_text("torn")
        raise KeyboardInterrupt
    assert not list(tmp_path.iterdir())


def test_of_two_compiles_at_once_the_later_wins(tmp_path):
    with replacing(tmp_path) as slower:
        publish(tmp_path, "old")
        for name in ("model.so", "weights.safetensors"):
            (slower / name).write_text("slower")
        Manifest(90, "slower", {}, (), (), ()).write(slower)
    assert contents(tmp_path) == model("slower")
    assert_plain(tmp_path)


@pytest.mark.parametrize(
    "files",
    [
        {"thesis.tex": ""},
        {"manifest.json": '{"name": "another program"}', "weights.safetensors": "theirs"},
        {"manifest.json": "no JSON", "model.so": "theirs"},
    ],
)
def test_a_folder_of_other_files_is_refused(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(CutlassError, match="holds other files"):
        publish(tmp_path, "new")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == files


def test_a_folder_of_hidden_files_counts_as_empty(tmp_path):
    (tmp_path / ".gitkeep").touch()
    publish(tmp_path, "new")
    assert contents(tmp_path) == model("new")
    assert (tmp_path / ".gitkeep").exists()


def test_a_damaged_model_can_be_compiled_again(tmp_path):
    publish(tmp_path, "tvm_cutlass_open_session")
    (tmp_path / "manifest.json").write_text('{"format_ver')
    publish(tmp_path, "new")
    assert contents(tmp_path) == model("new")


@pytest.mark.parametrize("earlier", ["bare", "old"], ids=["added", "edited"])
def test_a_file_of_the_users_is_neither_replaced_nor_removed(tmp_path, earlier):
    publish(tmp_path, earlier)
    (tmp_path / "tokenizer").mkdir(exist_ok=True)
    (tmp_path / "tokenizer/vocabulary").write_text("mine")
    mine = {"tokenizer/vocabulary": "mine"}
    with pytest.raises(CutlassError, match=r"tokenizer/vocabulary is not as.*Move it"):
        publish(tmp_path, "new")
    assert contents(tmp_path) == model(earlier) | mine
    publish(tmp_path, "mine", list(mine))  # The same bytes are in nobody's way.
    publish(tmp_path, "bare")
    assert contents(tmp_path) == model("bare") | mine


def test_no_file_outside_the_folder_is_changed(tmp_path):
    publish(folder := tmp_path / "model", "old")
    (folder / "tokenizer").rename(tmp_path / "outside")
    (folder / "tokenizer").symlink_to("../outside")
    fields = json.loads((folder / "manifest.json").read_text())
    for name in ("../outside/vocabulary", str(tmp_path / "outside/vocabulary")):
        fields["files"][name] = fields["files"]["tokenizer/vocabulary"]
    (folder / "manifest.json").write_text(json.dumps(fields))
    with pytest.raises(CutlassError, match="tokenizer/vocabulary"):
        publish(folder, "new")
    publish(folder, "bare")
    assert (tmp_path / "outside/vocabulary").read_text() == "old"


def test_a_tokenizer_that_no_manifest_lists_is_replaced_and_kept(tmp_path):
    publish(tmp_path, "old", ["tokenizer/vocabulary"])
    fields = json.loads((tmp_path / "manifest.json").read_text())
    fields.pop("files", None)
    (tmp_path / "manifest.json").write_text(json.dumps(fields))
    with pytest.warns(UserWarning, match="may be your own"):
        publish(tmp_path, "new")
    (kept,) = tmp_path.glob("tokenizer/*.old")
    assert contents(tmp_path) == model("new") | {f"tokenizer/{kept.name}": "old"}


@pytest.mark.parametrize("missing", ["link", "symlink"])
def test_a_file_system_without_links_gets_the_same_files(tmp_path, monkeypatch, missing):
    def unsupported(*_, **__):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, missing, unsupported)
    for version in ("old", "new"):
        publish(tmp_path, version)
        assert contents(tmp_path) == model(version)
        assert_plain(tmp_path)


def test_a_shell_in_the_folder_stays_in_it(tmp_path):
    publish(tmp_path, "old")
    with contextlib.chdir(tmp_path):
        publish(tmp_path, "new")
        assert os.path.samefile(".", tmp_path)  # noqa: PTH121

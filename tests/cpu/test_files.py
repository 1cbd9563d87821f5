"""What a killed writer leaves behind."""

import subprocess
import sys

from tvm_cutlass_byoc.files import replacing_file

WRITER = """
import pathlib, sys
from tvm_cutlass_byoc.files import replacing_file
with replacing_file(pathlib.Path(sys.argv[1])) as draft:
    draft.write_text("half")
    print(flush=True)
    sys.stdin.read()
"""


def test_the_next_writer_removes_a_dead_ones_draft_and_no_other_file(tmp_path):
    def write(name):
        with replacing_file(tmp_path / name) as draft:
            draft.write_text(name)
        return sorted(path.read_text() for path in tmp_path.iterdir())

    (tmp_path / ".partial-notes").write_text("mine")
    command = [sys.executable, "-c", WRITER, tmp_path / "vectors.npy"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        assert "half" in write("a.npy")
        writer.kill()
    assert write("b.npz") == ["a.npy", "b.npz", "mine"]

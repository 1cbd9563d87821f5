"""`bench --against autotvm` with no old TVM: a stand-in answers through the real worker."""

import ast
import sys
from contextlib import closing

import numpy as np
import pytest

from tvm_cutlass_byoc import CutlassError
from tvm_cutlass_byoc.cli import main
from tvm_cutlass_byoc.cli.bench.autotvm import WORKER, OldTvm, RelayJob
from tvm_cutlass_byoc.cli.bench.measure import time_once
from zoo.saved_models import RELAY

MODEL = [str(RELAY / "dense_any.json.gz"), "--params", str(RELAY / "dense_any.params")]
STAND_IN = f"""#!{sys.executable}
import inspect, os, runpy, sys
import numpy as np

worker = runpy.run_path(sys.argv[1])
print("A banner with no end of line", end="", flush=True)

class Session:
    def __init__(self, progress):
        self.progress = progress

    def __getattr__(self, name):
        def checked(**arguments):
            inspect.signature(getattr(worker["Session"], name)).bind(self, **arguments)
            os.system("echo '[noise]'")
            return getattr(self, "on_" + name)(**arguments)
        return checked

    def on_version(self):
        return os.environ["TOPHUB_LOCATION"]

    def on_read(self, inputs, names, target, **_):
        self.inputs = dict(zip(names, np.load(inputs).values()))
        if target == "crash":
            print("Segmentation fault", file=sys.stderr, flush=True)
            os._exit(3)
        return dict(cuda=2)[target]

    def on_tune(self, log, trials):
        open(log, "a").write("x" * trials)
        self.progress(trials)

    def on_build(self, log):
        trials = os.path.getsize(log)
        counts = dict(fewest_trials=trials, untuned_tasks=0)
        return dict(counts, last_gain=0.02, sums=["float16"], has_cuda_graph=True)

    def on_time_ms(self):
        return 7.5

    def on_times_by_op(self):
        return [("nn_dense", 3, 7.0)]

    def on_save_outputs(self, path):
        np.savez(path, *(self.inputs["file"] + n for n in range(12)))

worker["serve"](Session)
"""


@pytest.fixture
def start(tmp_path):
    (python := tmp_path / "old python").write_text(STAND_IN)
    python.chmod(0o755)
    log = tmp_path / "logs" / "autotvm.log"
    return lambda trials: closing(
        OldTvm(RelayJob(str(python), RELAY, None, None, log, trials), tmp_path)
    )


def test_it_tunes_builds_runs_and_is_timed_by_its_own_clock(start):
    with start(5) as old:
        tuning = old.build({"file": np.zeros(3)}, "cuda")
        assert [int(output[0]) for output in old()] == list(range(12))
        assert time_once(old) == 7.5
        assert old.times_by_op() == [("nn_dense", 3, 7.0)]
    assert "TVM NONE, 2 tasks of at least 5 trials, whose last 100 gained 2.0%" in str(tuning)
    with start(0) as old:
        assert old.build({}, "cuda").fewest_trials == 5


@pytest.mark.parametrize(
    ("target", "message"),
    [("rocm", "says: KeyError: 'rocm'"), ("crash", "status 3: Segmentation fault")],
)
def test_a_failure_has_its_cause(start, target, message):
    with start(1) as old, pytest.raises(CutlassError, match=message):
        old.build({}, target)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (MODEL, "--old-python"),
        ([*MODEL, "--old-python", "/no/such/python"], "No such file or directory. Name with"),
        ([*MODEL, "--old-python", sys.executable], "cannot import Relay"),
        ([*MODEL, "--old-python", sys.executable, "--autotvm-log", "no.log"], "no log no.log"),
        (["model.onnx", "--old-python", sys.executable], "Relay alone"),
    ],
)
def test_what_is_needed_is_named(arguments, message, capsys):
    assert main(["bench", *arguments, "--against", "autotvm"]) == 2
    assert message in capsys.readouterr().err


def test_the_worker_is_python_3_7():
    assert ast.parse(WORKER.read_text(), feature_version=(3, 7)).body

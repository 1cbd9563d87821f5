"""models/embed_parquet.py on a real Ray, on loopback, with two mock GPUs."""

import pickle
import runpy
import tempfile
from pathlib import Path

import numpy as np
import pytest

from tests.support import mock_gpu, sentences, worker
from tvm_cutlass_byoc import compile_model
from tvm_cutlass_byoc.backend import reference
from tvm_cutlass_byoc.frontend import from_huggingface

ROOT = Path(__file__).parents[3]


def test_each_row_gets_its_vector(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # Ray then keeps to loopback.
    monkeypatch.setenv("PYTHONPATH", f"{worker.NO_PYTORCH}:{ROOT}", prepend=":")
    monkeypatch.setenv(worker.WORKLOADS, str(tmp_path / "workloads"))
    ray = pytest.importorskip("ray")
    import pyarrow
    from pyarrow import parquet

    theirs, workloads = sentences.embedder(tmp_path), {}
    monkeypatch.setattr(reference, "register", workloads.update)
    with mock_gpu.mock_gpu():
        imported = from_huggingface(theirs, (1, 4))
        compile_model(*imported, tmp_path / "out", 90, tune=False, check=False)
    (tmp_path / "workloads").write_bytes(pickle.dumps(workloads))
    texts = sentences.TEXTS * 2
    corpus = pyarrow.table({"id": range(14), "text": texts, **sentences.awkward_columns(14)})
    parquet.write_table(corpus, tmp_path / "in.parquet")

    names = ("out", "in.parquet", "vectors")
    monkeypatch.setattr("sys.argv", ["embed_parquet.py", *(str(tmp_path / n) for n in names)])
    with tempfile.TemporaryDirectory() as short_path:
        ray.init(
            address="local",
            num_cpus=4,
            num_gpus=2,
            include_dashboard=False,
            object_store_memory=100 << 20,
            runtime_env={"worker_process_setup_hook": "tests.support.worker.mock_gpu_in_actors"},
            _node_ip_address="127.0.0.1",
            _temp_dir=short_path,
        )
        try:
            runpy.run_path(str(ROOT / "models" / "embed_parquet.py"), run_name="__main__")
        finally:
            ray.shutdown()
    rows = parquet.read_table(tmp_path / "vectors").sort_by("id")
    assert rows.drop_columns("embedding").equals(parquet.read_table(tmp_path / "in.parquet"))
    found = np.array(rows["embedding"].to_pylist())
    np.testing.assert_allclose(found, theirs.encode(texts), atol=6e-3)

"""ONNX repositories by name, on a stand-in for the hub and in its real cache."""

import httpx
import huggingface_hub
import numpy as np
import onnx
import pytest
from huggingface_hub import constants

from tests.support.onnx_graphs import Case, save_together
from tvm_cutlass_byoc import CutlassError
from tvm_cutlass_byoc.frontend import from_onnx

W = np.arange(16, dtype="float32").reshape(4, 4)


def save(path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    save_together([Case("y = MatMul(x, w)", {"x": W}, {"w": W})], path)
    onnx.save(onnx.load(path), path, **options)


def test_offline_the_only_cached_file_is_not_taken_for_the_model(tmp_path, monkeypatch):
    repository, commit = tmp_path / "models--me--mine", "a" * 40
    save(repository / "snapshots" / commit / "onnx" / "model_quantized.onnx")
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(CutlassError, match=r"cache of me/mine has no onnx/model\.onnx"):
        from_onnx("me/mine")
    assert list(from_onnx("me/mine/onnx/model_quantized.onnx")[1]) == ["case0_w"]


def test_external_data_of_any_name_is_downloaded_and_nothing_else(tmp_path, monkeypatch):
    hub, cache = tmp_path / "hub", tmp_path / "cache"
    external = {"save_as_external_data": True, "location": "weights.pb", "size_threshold": 0}
    save(hub / "onnx" / "model.onnx", **external)
    (cache / "onnx").mkdir(parents=True)
    files = ["onnx/model.onnx", "onnx/weights.pb", "onnx/model.onnx.old", "weights.pb"]
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda _: files)
    monkeypatch.setattr(
        huggingface_hub, "hf_hub_download", lambda _, file: str((hub / file).rename(cache / file))
    )
    np.testing.assert_array_equal(from_onnx("me/mine")[1]["case0_w"], W)


@pytest.mark.parametrize("error", [httpx.ReadTimeout("timed out"), RuntimeError("timed out")])
def test_a_download_that_times_out_is_one_error(error, monkeypatch):
    def download(*_):
        raise error

    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda _: ["model.onnx"])
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    with pytest.raises(CutlassError, match=r"Cannot download me/mine/model\.onnx: timed out"):
        from_onnx("me/mine")

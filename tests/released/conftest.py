"""What earlier releases promised. These tests import public names and test support only.

fixtures/0.1.0.tar.xz holds what that release wrote, and is never made again:

    sm_90/       encoder.py's model, compiled for sm 90
    mock/        support/serving.py's encoder with that release's session, on the mock of CUDA
    bert.jsonl   the tuning log of fixtures/relay/bert_fp16, with the mock harness's times

fixtures/8c560a9.tar.xz holds what that commit wrote, with its source paths blanked:

    mock_convolution/   convolution.py's model with that commit's session, on the mock of CUDA

fixtures/8c560a9.json.gz is a dense layer that it partitioned, tuned and saved.
"""

import shutil
from pathlib import Path

import pytest


@pytest.fixture
def released(tmp_path):
    for archive in Path(__file__).with_name("fixtures").glob("*.tar.xz"):
        shutil.unpack_archive(archive, tmp_path, filter="data")
    return tmp_path

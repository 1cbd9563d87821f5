# Every target sets up what it needs in .venv.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
# Without a CUDA toolkit on PATH, nvcc comes from pip.
NVCC_EXTRA := ,nvcc
EXTRAS := huggingface,onnx,dev$(if $(shell command -v nvcc),,$(NVCC_EXTRA))

.PHONY: demo test lint check-wheel

demo: $(READY)
	$(BIN)/python models/huggingface_bert.py

test: lint
	$(BIN)/python -m pytest -n auto --dist loadfile

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

check-wheel:
	PYTHON=$(PYTHON) .ci/check-wheel

$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet torch==2.13.0 --editable ".[$(EXTRAS)]"
	touch $@

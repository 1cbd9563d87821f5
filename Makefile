# Every target sets up what it needs in .venv.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
# Without a CUDA toolkit on PATH, nvcc comes from pip.
NVCC_EXTRA := ,nvcc
EXTRAS := huggingface,onnx,ray,dev$(if $(shell command -v nvcc),,$(NVCC_EXTRA))
QUICK := tests/cpu/frontend/test_huggingface.py tests/nvcc/test_readme.py::test_the_shell_example \
	tests/cpu/passes/test_families.py::test_a_layer_in_float16_is_five_kernels

.PHONY: demo test test-newest lint check-wheel

demo: $(READY)
	$(BIN)/python models/huggingface_bert.py

# Every core has a worker, so more threads would only wait for each other.
test: lint
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n auto --dist loadfile

# .venv has the oldest transformers that the extra allows. This tries the newest beside it.
test-newest: $(READY)
	rm -rf $(VENV)/newest
	$(BIN)/python -m pip install --quiet --target $(VENV)/newest transformers
	PYTHONPATH=$(VENV)/newest $(BIN)/python -m pytest -n auto $(QUICK)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	find tvm_cutlass_byoc tests -name '*.cu*' -o -name '*.cc' -o -name '*.h' \
		| xargs $(BIN)/clang-format --dry-run -Werror

check-wheel:
	PYTHON=$(PYTHON) .ci/check-wheel

$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet torch==2.13.0 transformers==5.17.0 sentence-transformers==6.0.1 \
		--editable ".[$(EXTRAS)]"
	touch $@

PYTHON ?= python3
BIN := .venv/bin
# The build of torch that the tests install. Set TORCH=torch for the newest.
TORCH ?= torch==2.13.0

.PHONY: demo test lint docs bench stress

# Without a GPU the demo needs no framework. With one, it needs a framework to hold the arrays.
demo: .venv/.package
	@if nvidia-smi -L >/dev/null 2>&1; then $(BIN)/pip install --quiet --group torch; fi
	$(BIN)/python samples/demo.py

test: lint .venv/oldest/.package
	$(BIN)/pytest -n auto --maxprocesses 16 --dist worksteal -q

lint: .venv/.development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Rewrites the pages that are generated.
docs: .venv/.development
	$(BIN)/python -m devtools.reference
	$(BIN)/python -m benchmarks.publish

bench: .venv/.development
	$(BIN)/pip install --quiet quack-kernels==0.6.5 "jax[cuda13]" cupy-cuda13x
	$(BIN)/python -m benchmarks

stress: .venv/.development
	$(BIN)/python -m stress

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.package: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --upgrade "pip>=25.1"
	$(BIN)/pip install --quiet --editable .
	@touch $@

# The tests also compile with the oldest CuTeDSL that we support.
.venv/oldest/.package: pyproject.toml | $(BIN)/python
	$(PYTHON) -m venv .venv/oldest
	.venv/oldest/bin/pip install --quiet "nvidia-cutlass-dsl==4.5.*" apache-tvm-ffi numpy ml_dtypes
	@touch $@

.venv/.development: .venv/.package
	$(BIN)/pip install --quiet "$(TORCH)" --group dev
	@touch $@

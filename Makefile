PYTHON ?= python3
# The release that CI runs. Any from 2.6 on may be given: make test TORCH=torch==2.6.0
TORCH ?= torch==2.13.0
BIN := .venv/bin

.PHONY: demo test lint bench setup

demo: setup
	$(BIN)/python examples/demo.py

test: setup
	$(BIN)/python -m pytest

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: setup
	$(BIN)/python -m benchmarks.overhead

setup: .venv/installed
	@scripts/get-etcd

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "$(TORCH)"
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

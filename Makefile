PYTHON ?= python3
# The release that CI runs. Any from 2.6 on may be given: make test TORCH=torch==2.6.0
TORCH ?= torch==2.13.0
SEED ?= 1
DURATION ?= 300
BIN := .venv/bin
# Most tests spend much of their time waiting for processes.
PYTEST := $(BIN)/python -m pytest --numprocesses 3 --dist worksteal

.PHONY: demo test test-kubernetes test-browser lint chaos bench setup

demo: setup
	$(BIN)/python examples/demo.py

test: setup
	$(PYTEST) -m "not kubernetes and not browser"

test-kubernetes: setup
	scripts/get-kubernetes
	$(PYTEST) -m kubernetes tests/kubernetes

test-browser: setup
	$(BIN)/python -m pytest -m browser tests/operating

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

chaos: setup
	$(BIN)/python -m tests.chaos --seed $(SEED) --duration $(DURATION) $(if $(FAULTS),--faults $(FAULTS))

bench: setup
	$(BIN)/pip install --quiet --editable ".[bench]"
	scripts/get-ft-launcher "$(TORCH)"
	$(BIN)/python -m benchmarks $(TABLES)

setup: .venv/installed
	@scripts/get-etcd

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile "$(TORCH)"
	$(BIN)/pip install --quiet --no-compile --editable ".[dev]"
	@# On every core, unlike pip, and without the bulk that is never imported.
	-$(BIN)/python -m compileall -qq -j 0 -x '/(tests?|testing/_internal|transformers/models)/' .venv/lib
	touch $@

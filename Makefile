PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
TORCH ?= 2.11.0

.PHONY: test quick sweep lint demo bench notebooks reference test-torch

test: lint
	$(BIN)/pytest -q -n auto --maxprocesses 4

# A part of the tests, which takes about a minute.
quick: $(VENV)/.test
	$(BIN)/pytest -q -n auto --maxprocesses 4 --quick

# All of torch's samples of its operators and modules, of which make test runs a slice.
sweep: $(VENV)/.test
	$(BIN)/pytest -q -n auto --maxprocesses 4 --sweep tests/sweep

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

demo: $(VENV)/.demo
	$(BIN)/python notebooks/quickstart.py

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks

# Runs the notebooks and stores their new outputs.
notebooks: $(VENV)/.test
	$(BIN)/jupyter execute --inplace notebooks/*.ipynb

reference: $(VENV)/.test
	$(BIN)/python docs/make_reference.py

# The tests on another torch, in an environment of its own: make test-torch TORCH=2.14.1, or newest
# The compiler of torch 2.11 cannot trace optree 0.20.
test-torch:
	$(PYTHON) -m venv .venv-$(TORCH)
	.venv-$(TORCH)/bin/pip install -q -U "torch$(if $(filter-out newest,$(TORCH)),==$(TORCH))" $(if $(filter 2.11%,$(TORCH)),"optree<0.20") -e ".[test]"
	.venv-$(TORCH)/bin/pytest -q -n auto --maxprocesses 4

# One stamp for each extra, so that the demo does not wait for the test tools.
$(VENV)/.%: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -c constraints.txt torch==2.13.0 -e ".[$*]"
	touch $@

PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin

.PHONY: demo quick test soak clients bench docs lint clean

demo: $(VENV)/.runtime
	$(BIN)/ds4ctl demo $(ARGS)

quick: $(VENV)/.dev
	$(BIN)/pytest -n auto --dist worksteal -m "not slow" $(ARGS)

test: $(VENV)/.dev
	$(BIN)/pytest -n auto --dist worksteal $(ARGS)

bench: $(VENV)/.bench
	$(BIN)/python benchmarks/targets.py $(ARGS)

soak: $(VENV)/.dev
	SOAK=1 $(BIN)/pytest -n auto tests/faults tests/fuzz $(ARGS)
	$(BIN)/python benchmarks/leaks.py --long

clients: $(VENV)/.dev
	$(BIN)/python -m tests.clients.real_clients $(ARGS)

docs: $(VENV)/.dev
	$(BIN)/python -m tests.support.manual

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

clean:
	rm -rf $(VENV) dist

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
	  { echo 'ds4ctl needs Python 3.11 or newer. Name one: make PYTHON=python3.12' >&2; exit 1; }
	$(PYTHON) -m venv $(VENV)

$(VENV)/.runtime: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	@touch $@

$(VENV)/.bench: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[bench]'
	@touch $@ $(VENV)/.dev $(VENV)/.runtime

$(VENV)/.dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[dev]'
	@touch $@ $(VENV)/.runtime

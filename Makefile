# The first of these that is new enough makes the environment. A stock Mac's python3 is 3.9.
PYTHON ?= python3 python3.14 python3.13 python3.12 python3.11 python3.15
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

# The seeded traffic runs alone, because it checks times.
soak: $(VENV)/.dev
	SOAK=1 $(BIN)/pytest -n auto --dist worksteal -k "soak or test_kills or test_lost_turns or fuzz or junk or random_walk" $(ARGS)
	SOAK=1 $(BIN)/pytest tests/requests/test_traffic.py

clients: $(VENV)/.dev
	$(BIN)/python -m tests.clients.real_clients $(ARGS)

docs: $(VENV)/.dev
	$(BIN)/python -m tests.support.manual

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --platform darwin --cache-dir .mypy_darwin_cache
	$(BIN)/lint-imports

clean:
	rm -rf $(VENV) dist

$(BIN)/pip:
	@for python in $(PYTHON); do \
	  if $$python -c 'import ensurepip, sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then \
	    echo $$python -m venv $(VENV); exec $$python -m venv $(VENV); \
	  fi; \
	done; \
	if command -v uv >/dev/null; then exec uv venv --seed --allow-existing --python '>=3.11' $(VENV); fi; \
	echo 'ds4ctl needs Python 3.11 or newer with its venv module, or uv.' >&2; \
	echo 'Run `brew install python` or `apt install python3-venv`, or name one: make PYTHON=PATH' >&2; \
	exit 1

$(VENV)/.runtime: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	@touch $@

$(VENV)/.bench: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[bench]'
	@touch $@ $(VENV)/.dev $(VENV)/.runtime

$(VENV)/.dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[dev]'
	@touch $@ $(VENV)/.runtime

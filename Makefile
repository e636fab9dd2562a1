PYTHON ?= python3
BIN := .venv/bin
NATIVE := pyproject.toml CMakeLists.txt $(wildcard cc/*.* cc/*/*.*)

.PHONY: install train test interop lint

install: .venv/installed

.venv/installed: $(NATIVE)
	@test -x $(BIN)/pip || $(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
	  { echo "$(PYTHON) is not Python 3.11 or later. Name one: make $(MAKECMDGOALS) PYTHON=python3.13"; exit 2; }
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	@echo "Installing into .venv. The first time takes a few minutes."
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

train: install
	$(BIN)/jax-metal-ops train

test: install
	$(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist worksteal

interop: install
	$(BIN)/pip install --quiet --editable ".[dev,interop]"
	$(BIN)/pytest -m interop

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

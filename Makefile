PYTHON ?= python3
BIN := .venv/bin
INSTALL ?= $(BIN)/python -m pip install --no-compile

# Nothing that runs from here reaches out.
export WANDB_MODE := offline
export WANDB_ERROR_REPORTING := false
export MLFLOW_DISABLE_TELEMETRY := true
export DO_NOT_TRACK := true
# Without bytecode, each process that a test starts would compile torch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test lint docs

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(INSTALL) --quiet -c constraints.txt -e ".[dev]"
	touch $@

demo: install
	$(BIN)/python examples/demo.py

test: install
	$(BIN)/python -m pytest -n 2 --dist worksteal

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: install
	$(BIN)/python docs/make_reference.py > docs/reference.md

PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test lint package reference compatibility

install: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

demo: install
	$(BIN)/thalweg demo

# The tests start hundreds of interpreters, which would each compile the source where bytecode is not kept.
test: install
	$(BIN)/python -m compileall -q src
	$(BIN)/pytest --numprocesses 2

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

package:
	PYTHON=$(PYTHON) .ci/package

reference: install
	PYTHONPATH=tests $(BIN)/python -m support.reference

compatibility: install
	$(BIN)/python benchmarks/compatibility.py $(ARGS)

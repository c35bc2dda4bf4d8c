PYTHON ?= python3
BIN := .venv/bin
DEVICE := cuda

.PHONY: install minio demo test test-slow lint package reference compatibility architectures matrix slurm gpu-test gpu-bench

install: .venv/.installed

# All that the demo needs, which is half of what the tests do.
.venv/.runtime: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	touch $@

# PyPI's torchvision fails to import beside a CPU build of torch, and other libraries import it wherever
# they find it. So it goes into a folder of its own, which only the tests that need it put on their path.
.venv/.installed: .venv/.runtime
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	$(BIN)/pip install --quiet --constraint constraints.txt --no-deps --upgrade --target .venv/vision timm torchvision
	touch $@

# The S3 server that the tests of object storage start. They are skipped without it.
minio: .venv/minio/bin/minio

.venv/minio/bin/minio: | .venv/.installed
	micromamba create --yes --quiet --prefix $(CURDIR)/.venv/minio --channel conda-forge minio-server

demo: .venv/.runtime
	$(BIN)/thalweg demo

test: MARKS := not slow
test-slow: MARKS := slow
# The tests start hundreds of interpreters, which would each compile the source where bytecode is not kept.
test test-slow: install
	$(BIN)/python -m compileall -q src
	$(BIN)/pytest --numprocesses 2 -m "$(MARKS) and not architectures" $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

package:
	PYTHON=$(PYTHON) .ci/package

reference: install
	PYTHONPATH=tests $(BIN)/python -m support.reference

matrix: install
	.ci/matrix lowest 3.11 $(ARGS)
	.ci/matrix newest 3.13 $(ARGS)
	.ci/matrix newest 3.14 --earlier-python=.venv/matrix/newest-3.13/bin/python $(ARGS)

compatibility: install
	$(BIN)/python benchmarks/compatibility.py $(ARGS)

architectures: install
	HF_HUB_OFFLINE=1 PYTHONPATH=$(CURDIR)/.venv/vision $(BIN)/pytest tests/architectures -m "" --numprocesses 2 $(ARGS)

slurm: install
	tests/slurm/isolated $(BIN)/pytest tests/slurm/check_jobs.py $(ARGS)

# Most of the time goes to compiling, so several processes share the card. Passed tests leave no checkpoints.
gpu-test: install
	$(BIN)/pytest -m gpu --device=$(DEVICE) --numprocesses auto --maxprocesses 8 --dist worksteal \
		-o tmp_path_retention_policy=failed $(ARGS)

gpu-bench: install
	$(BIN)/python benchmarks/gpu.py --device $(DEVICE) $(ARGS)

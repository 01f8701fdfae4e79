PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test lint benchmark

demo: $(VENV)/installed
	$(BIN)/onnxreduce demo

test: $(VENV)/installed
	$(BIN)/pytest -n auto --maxprocesses 4 $(ARGS)

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/vermin --no-tips --violations --target=3.8- onnxreduce/_runners
	$(BIN)/lint-imports --no-logo

benchmark: $(VENV)/installed
	$(BIN)/python -m benchmarks.compare $(ARGS)

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

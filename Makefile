PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
MARKS ?= not slow

.PHONY: demo test test-all lint benchmark

demo: $(VENV)/installed
	$(BIN)/onnxreduce demo

# The tests start many processes, which should neither compile our source nor spin BLAS threads.
test: $(VENV)/installed $(VENV)/bindings $(VENV)/other/installed
	$(BIN)/python -m compileall -q onnxreduce
	OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal -m '$(MARKS)' $(ARGS)

test-all:
	$(MAKE) test MARKS=

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/vermin --no-tips --violations --target=3.8- onnxreduce/_hosted onnxreduce/_runners
	$(BIN)/lint-imports --no-logo

benchmark: $(VENV)/installed
	$(BIN)/python -m benchmarks.compare $(ARGS)

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

# The tests that hold our calls to classic TensorRT's real bindings skip where this fails.
$(VENV)/bindings: $(VENV)/installed tests/runners/bindings.py
	-$(BIN)/python -m tests.runners.bindings && touch $@

# A Python with nothing of ours, and 3.8 if there is one. The tests that it hosts skip without it.
$(VENV)/other/installed: $(VENV)/installed tests/other_python.py
	-$(BIN)/python -m tests.other_python && touch $@

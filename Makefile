PYTHON ?= python3
DEMO_PORT ?= 8000
BIN := .venv/bin
# Python compiles a module when it is first imported, so compiling them all would only be slower.
unexport PYTHONDONTWRITEBYTECODE
INSTALL := $(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable
PRODUCT := .venv/installed-product
TOOLS := .venv/installed-tools

.PHONY: install demo test test-slow format docs

install: $(TOOLS)

$(PRODUCT): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) .
	touch $@

$(TOOLS): $(PRODUCT)
	$(INSTALL) ".[dev]"
	touch $@

demo: $(PRODUCT)
	$(BIN)/foe demo --port $(DEMO_PORT)

test: $(TOOLS)
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	OMP_NUM_THREADS=1 $(BIN)/pytest -m "not slow" --numprocesses 2 --dist loadfile

test-slow: $(TOOLS)
	OMP_NUM_THREADS=1 $(BIN)/pytest -m slow --numprocesses 2 --dist loadfile

format: $(TOOLS)
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

docs: $(PRODUCT)
	$(BIN)/python docs/generate.py

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test docs gpu lint install

demo: install  # each job on scikit-learn's digits; leaves its files in shiftplug-demo/
	$(BIN)/shiftplug demo

test: install
	$(BIN)/pytest -n 2 --dist worksteal

docs: install  # the manual, as a site in site/; any warning fails
	$(BIN)/python docs/_site/generate.py
	$(BIN)/mkdocs build --strict

gpu: install  # the CUDA tests and benchmarks, in under nine minutes; writes gpu-results.md
	$(BIN)/python -m benchmarks gpu

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --editable ".[dev]"
	touch $@

PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: demo test test-cluster lint format

demo: $(INSTALLED)
	$(BIN)/python jobs/search.py --dataset mnist-5k --family power_law
	@echo "Run 'source .venv/bin/activate' first to type those as they stand."

test: lint
	$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder --ignore tests/cluster

test-cluster: $(INSTALLED)
	$(BIN)/pytest tests/cluster

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

format: $(INSTALLED)
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

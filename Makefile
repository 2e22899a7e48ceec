PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
INSTALLED := .venv/.installed
DEMO := demo-output
PYTEST := $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder

.PHONY: demo test test-end-to-end test-cluster lint format

demo: $(INSTALLED)
	$(BIN)/python jobs/search.py --dataset mnist-5k --family power_law
	test -e $(DEMO)/operator.json || $(BIN)/freqdiff export --out $(DEMO)
	test -e $(DEMO)/model/model.json || $(BIN)/freqdiff train --dataset mnist-5k \
		--operator $(DEMO)/operator.json --set train.steps=3200 --out $(DEMO)/model
	@echo "The decision is in $(DEMO)/report.html, and its model's digits in $(DEMO)/model/samples.png."
	@echo "Run 'source .venv/bin/activate' first to type the commands above as they stand."

test: lint
	$(PYTEST) --ignore tests/cluster --ignore tests/end_to_end

test-end-to-end: $(INSTALLED)
	$(PYTEST) tests/end_to_end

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

$(INSTALLED): pyproject.toml .python-version
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode --editable '.[dev]'
	$(BIN)/python -m compileall -q freqdiff
	touch $@

PYTHON ?= python$(shell cat .python-version)
# More for pip to install, such as a particular build of PyTorch.
PIP_ARGS ?=
BIN := .venv/bin
DEPENDENCIES := requirements.txt pyproject.toml

.PHONY: run test test-fast lint

run: .venv/installed
	$(BIN)/grounding app

test: .venv/installed-dev
	npm test
	OMP_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile

test-fast: .venv/installed-dev
	npm test
	OMP_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile -m "not slow"

lint: .venv/installed-dev node_modules/.package-lock.json
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	npm run lint

node_modules/.package-lock.json: package.json package-lock.json
	npm ci --no-audit --no-fund

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: $(DEPENDENCIES) | $(BIN)/pip
	$(BIN)/pip install $(PIP_ARGS) -e .
	touch $@

.venv/installed-dev: $(DEPENDENCIES) | $(BIN)/pip
	$(BIN)/pip install $(PIP_ARGS) -e '.[dev]'
	touch $@ .venv/installed

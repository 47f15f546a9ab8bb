PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint hosts

demo: .venv/lidar
	$(BIN)/gmm-nig demo

test: .venv/dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist loadfile

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

hosts:
	$(MAKE) -C examples/hosts

.venv/lidar .venv/dev: .venv/%: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q torch==2.13.0
	$(BIN)/pip install -q -e ".[$*]"
	touch $@

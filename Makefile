PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test test-slurm lint lint-style lint-types lint-imports wheel benchmark validate data

run: .venv/ready
	$(BIN)/cpbatch run data/cohort.parquet --overwrite

test: .venv/ready-dev
	$(BIN)/pytest -n 2 --dist loadfile -p no:benchmark

test-slurm: .venv/ready-dev
	$(BIN)/pytest -m slurm

lint: lint-style lint-types lint-imports

lint-style: .venv/ready-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

lint-types: .venv/ready-dev
	$(BIN)/mypy --strict engine cli

lint-imports: .venv/ready-dev
	$(BIN)/lint-imports --no-cache
	$(BIN)/python tests/helpers/check_import_cycles.py

wheel: .venv/ready-dev
	rm -rf dist
	$(BIN)/python -m build --wheel

benchmark: .venv/ready-dev
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[benchmark]'
	$(BIN)/pytest benchmarks

validate: .venv/ready-dev
	status=0; for script in tests/validation/*_validation.py; do \
		PYTHONPATH=tests/helpers $(BIN)/python $$script || status=1; \
	done; exit $$status

data: .venv/ready
	rm -f data/*-truth.parquet
	$(BIN)/cpbatch simulate discrimination -o data/cohort.parquet --overwrite
	$(BIN)/cpbatch simulate identification -o data/identification.parquet --overwrite
	$(BIN)/cpbatch simulate adaptation -o data/adaptation.parquet --overwrite
	$(BIN)/python data/make_tutorial.py data/tutorial

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check --editable .
	$(BIN)/python -m compileall -q engine cli
	touch $@

.venv/ready-dev: .venv/ready
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[dev]'
	touch $@

# Each target installs what it needs into .venv, and again only when pyproject.toml changes.

PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench
# Two installs into one environment would corrupt it.
.NOTPARALLEL:

demo: .venv/installed
	$(BIN)/hotloop demo

test: .venv/installed-test
	$(BIN)/python -m pytest -n 2

lint: .venv/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict src
	$(BIN)/lint-imports

bench: .venv/installed-peers
	$(BIN)/python -m benchmarks

# pip comes last in a new environment, so one that was left half made is made again.
$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --editable .
	@touch $@

.venv/installed-%: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	@touch $@ .venv/installed

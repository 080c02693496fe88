PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test lint gpu

run: .venv/.installed
	$(BIN)/accelerate launch launch/ttrv.py --adapt 40 --epochs 2 $(ARGS)

test: .venv/.installed
	$(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal $(ARGS)

gpu: .venv/.installed
	$(BIN)/pytest -n 4 -m gpu
	$(BIN)/python benchmarks/speed.py --device cuda --random-qwen 2b --questions 128 --tokens 128

lint: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --editable ".[dev]"
	touch $@

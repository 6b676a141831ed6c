PYTHON ?= python3
BIN := .venv/bin

.PHONY: lab test lint

lab: .venv/installed
	$(BIN)/jupyter lab notebooks/01_first_surgery.ipynb $(JUPYTER_FLAGS)

test: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile --nbmake tests notebooks

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy fxsurgery
	$(BIN)/lint-imports

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e ".[dev]"
	touch $@

PYTHON ?= python3
BIN := .venv/bin

# The oldest Triton that we support, and the newest that a supported torch takes.
TRITONS := 3.6.0 3.9.0
KERNEL_TESTS := tests/kernels/test_interpreter.py tests/kernels/test_compile.py \
	tests/epilogue/test_triton_offline.py

.PHONY: lab test test-hub test-tritons lint resolve

lab: .venv/installed
	$(BIN)/jupyter lab notebooks/01_first_surgery.ipynb $(JUPYTER_FLAGS)

# Files run in the order given. Left to xdist, those with one long test would come last, on one core.
test: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder -m "not hub" \
		--nbmake notebooks tests

# Real GPT-2, Whisper and SmolLM2. The notebooks that `make test` runs have SmolLM2 too.
test-hub: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 -m hub tests

# `make test` covers the installed Triton.
test-tritons: $(TRITONS:%=.venv/triton-%)
	for triton in $^; do \
		ls -d .venv/lib/*/site-packages/$${triton#.venv/}.dist-info 2>/dev/null && continue; \
		PYTHONPATH=$(CURDIR)/$$triton OMP_NUM_THREADS=1 \
			$(BIN)/pytest -q -n 2 --dist worksteal $(KERNEL_TESTS) || exit; \
	done

# pip may find a local or CPU build of torch that pins no Triton. uv asks the index alone.
resolve: .venv/installed
	for python in 3.11 3.12; do \
		$(BIN)/uv pip compile --quiet pyproject.toml --all-extras --constraint constraints.txt \
			--python-version $$python --python-platform x86_64-manylinux_2_28 >/dev/null || exit; \
	done

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy fxsurgery
	$(BIN)/lint-imports

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(PIP_FLAGS) -c constraints.txt -e ".[dev]"
	touch $@

.venv/triton-%: | .venv/installed
	$(BIN)/pip install --quiet --no-deps --no-compile --target $@ triton==$*

PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
PIP ?= $(BIN)/python -m pip

.PHONY: chaos demo scorecard bench bench-collector bench-slurm bench-prometheus bench-capacity bench-goodput bench-lemons bench-queries test test-fast slow-tests lint format reference schemas lock

demo: $(INSTALLED)
	@$(BIN)/warpvane demo

# Tests start the command hundreds of times, and with that variable set each would compile it anew.
# Four processes even on two cores, since many tests wait. tests/support/lanes.py says which runs what.
test: $(INSTALLED)
	PYTHONDONTWRITEBYTECODE= $(BIN)/pytest --numprocesses=4 --dist=loadgroup --no-loadscope-reorder $(ARGS)

test-fast: $(INSTALLED)
	TEST_NO_SERVERS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/pytest --numprocesses=logical --dist=loadfile -m "not slow" -rfE $(ARGS)

slow-tests:
	TEST_RECORD_SLOW=1 $(MAKE) test-fast ARGS="-m ''"

# DATA holds the public data: real/, reports/ and recordings/. ARGS="--preset real" runs the first two alone.
DATA ?= $(wildcard ../shared/data)
scorecard: $(INSTALLED)
	@$(BIN)/python -m benchmarks.scorecard --preset full --held-out --jobs 2 $(if $(DATA),--data $(DATA)) $(ARGS)

chaos: $(INSTALLED)
	@$(BIN)/python -m tests.chaos $(ARGS)

bench: $(INSTALLED)
	@$(BIN)/python -m benchmarks.speed $(ARGS)

bench-collector: $(INSTALLED)
	@$(BIN)/python -m benchmarks.collector $(ARGS)

bench-slurm: $(INSTALLED)
	@$(BIN)/python -m benchmarks.slurm $(ARGS)

bench-prometheus: $(INSTALLED)
	@$(BIN)/python -m benchmarks.prometheus_watch $(ARGS)

bench-capacity: $(INSTALLED)
	@OPENBLAS_NUM_THREADS=1 $(BIN)/python -m benchmarks.capacity $(ARGS)

bench-goodput: $(INSTALLED)
	@$(BIN)/python -m benchmarks.goodput $(ARGS)

bench-lemons: $(INSTALLED)
	@OPENBLAS_NUM_THREADS=1 $(BIN)/python -m benchmarks.lemons $(ARGS)

bench-queries: $(INSTALLED)
	@$(BIN)/python -m benchmarks.queries $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(INSTALLED)
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

reference: $(INSTALLED)
	$(BIN)/python -m warpvane.reference

schemas: $(INSTALLED)
	$(BIN)/python -m schemas.json_schema
	$(BIN)/python -m tests.support.promises

# Needs uv. The file holds versions only, so that it works with any package index.
lock:
	uv pip compile pyproject.toml --group dev --extra faust --universal --python-version 3.11 \
		--no-header --no-annotate --quiet --output-file requirements.lock

$(INSTALLED): pyproject.toml requirements.lock
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Warpvane needs Python 3.11 or later; try make PYTHON=python3.12")'
	@echo "Installing into .venv; this happens once."
	@$(PYTHON) -m venv .venv
	@$(PIP) install --quiet --requirement requirements.lock
	@$(PIP) install --quiet --no-deps --no-build-isolation --editable .
	@touch $@

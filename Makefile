PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test slow quick setup lint pins

run: setup
	$(BIN)/bench run --job smoke --stack horovod --stack ddp
	$(BIN)/bench report results/

# The quick checks fill the time in which the slow tests leave a core idle.
test: setup
	$(MAKE) --jobs=2 --output-sync slow quick NICE=nice

slow: setup
	$(BIN)/pytest -m slow --durations=10

quick: .venv/installed lint
	$(NICE) $(BIN)/pytest -q -m "not slow"

setup: .venv/horovod

lint: .venv/installed
	$(NICE) $(BIN)/ruff check . .ci
	$(NICE) $(BIN)/ruff format --check . .ci
	$(NICE) $(BIN)/mypy
	$(NICE) $(BIN)/lint-imports

pins:
	sed -i '/^[^#]/d' requirements/pinned.txt
	$(BIN)/pip freeze --all --exclude-editable --exclude horovod --exclude pip \
		| sed 's/+[a-z0-9]*$$//' >> requirements/pinned.txt

.venv/installed: pyproject.toml requirements/pinned.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("bench needs Python 3.11 or later. Name one: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --requirement requirements/pinned.txt
	$(BIN)/pip install --quiet --no-deps --no-build-isolation --editable .
	touch $@

.venv/horovod: .venv/installed
	$(BIN)/bench setup horovod
	touch $@

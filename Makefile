PYTHON ?= python3
BIN := .venv/bin
PACING := $(addprefix tests/test_,command.py explain.py faults.py installed.py lockstep.py planning.py)

.PHONY: run test slow-pacing slow-rest quick setup lint pins

run: setup
	$(BIN)/bench run --job smoke --stack horovod --stack ddp
	$(BIN)/bench report results/

# Side by side, since installing, planning and waiting each leave a core idle.
test: setup
	$(MAKE) --jobs=3 --keep-going --output-sync slow-pacing slow-rest quick

slow-pacing: setup
	$(BIN)/pytest -m slow --durations=5 $(PACING)

slow-rest: setup
	$(BIN)/pytest -m slow --durations=5 $(addprefix --ignore=,$(PACING))

quick: .venv/installed lint
	$(BIN)/pytest -q -m "not slow"

setup: .venv/horovod

lint: .venv/installed
	$(BIN)/ruff check . .ci
	$(BIN)/ruff format --check . .ci
	$(BIN)/mypy
	$(BIN)/lint-imports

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

PYTHON ?= python3
BIN := .venv/bin
tests = $(foreach name,$(1),tests/test_$(name).py)
PACING := $(call tests,command explain faults lockstep planning training)
STACKS := $(call tests,hosts installed stacks)

.PHONY: run test slow-pacing slow-stacks slow-rest quick gpu setup system-packages lint pins

run: setup
	$(BIN)/bench run --job smoke --stack horovod --stack ddp
	$(BIN)/bench report results/

# Side by side, since installing, planning and waiting each leave a core idle.
test: setup system-packages
	$(MAKE) --jobs=4 --keep-going --output-sync slow-pacing slow-stacks slow-rest quick

slow-pacing: setup
	$(BIN)/pytest -m slow --durations=5 $(PACING)

slow-stacks: setup
	$(BIN)/pytest -m slow --durations=5 $(STACKS)

slow-rest: setup
	$(BIN)/pytest -m slow --durations=5 $(addprefix --ignore=,$(PACING) $(STACKS))

quick: .venv/installed lint
	$(BIN)/pytest -q -m "not slow"

gpu: setup
	$(BIN)/python -c 'import sys, torch; torch.cuda.is_available() or sys.exit("torch sees no CUDA GPU.")'
	$(BIN)/pytest -m gpu

setup: .venv/horovod

# For the tests of several hosts, which skip for anyone but root.
system-packages:
	@if [ "$$(id -u)" = 0 ] && command -v apt-get > /dev/null \
		&& ! (command -v slurmctld && command -v slurmd && command -v tc) > /dev/null; then \
		apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -qq -y \
			--no-install-recommends iproute2 munge slurm-client slurmctld slurmd > /dev/null; \
	fi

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

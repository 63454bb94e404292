PYTHON ?= python3
BIN := .venv/bin
GPU_VENV := build/gpu-venv
# In this order, the riskiest code comes first. tests/test_gpu.py marks each test with its part.
PARTS ?= scripts packing script-timing meters install fp32 bf16 fp16 checks
TRACKERS := build/trackers
TRITON := build/triton
OLDEST_TORCH := build/oldest-torch
OLDER_HUBS := 0.20.3 0.36.2 1.2.4
# The Pythons for which every version in requirements/pinned.txt has a wheel.
PINNED_PYTHONS := 3.11 3.12 3.13 3.14
WORKFLOWS := tests/experiment
SQUAD ?= ../shared/data/squad
EXAMPLE_BUDGET ?= 8m
STACKS := tests/cluster tests/runners tests/scripts/test_causes.py
FILES := tests/install tests/sandbox tests/parity tests/store tests/importers tests/tasks tests/planning

.PHONY: run example test slow-workflows slow-stacks slow-files slow-rest quick thorough gpu gpu-environment gpu-install setup system-packages lint pins

run: setup
	$(BIN)/bench run --job smoke --stack horovod --stack ddp --repeat auto --budget 5m
	$(BIN)/bench report results/

# Remakes reports/example. Its speeds are worth keeping only if nothing else runs meanwhile.
example: setup
	rm -rf build/example
	$(BIN)/bench run --job squad2-quick --stack horovod --stack ddp --out build/example \
		--set data.train=$(SQUAD)/train-v2.0-first10.json --set max_train_examples=all \
		--set data.eval=$(SQUAD)/dev-v2.0.json --set max_eval_examples=all \
		--set max_length=384 --budget $(EXAMPLE_BUDGET)
	$(BIN)/bench report build/example --out reports/example

# Side by side, since installing, planning and waiting each leave a core idle. The lanes are about
# equally long, with slow-files taking over from quick.
test: setup
	$(MAKE) --jobs=4 --keep-going --output-sync slow-workflows slow-stacks slow-rest quick slow-files

slow-workflows: setup
	$(BIN)/pytest -m slow --durations=5 $(WORKFLOWS)

slow-stacks: setup
	$(BIN)/pytest -m slow --durations=5 $(STACKS)

slow-files: setup
	$(BIN)/pytest -m slow --durations=5 $(FILES)

slow-rest: setup
	$(BIN)/pytest -m slow --durations=5 $(addprefix --ignore=,$(WORKFLOWS) $(STACKS) $(FILES))

quick: .venv/installed lint
	$(BIN)/pytest -q -m "not slow"

# Every flaw and every honest change of the test scripts, where `make test` takes a sample.
# Then the tests marked `thorough`, with Triton, the oldest torch and the real experiment trackers.
thorough: setup $(TRITON)/installed $(OLDEST_TORCH)/installed $(TRACKERS)/installed
	BENCH_TEST_THOROUGH=1 $(BIN)/pytest -m "not thorough" tests/scripts/test_causes.py tests/sandbox/test_workflows.py
	BENCH_TEST_THOROUGH=1 $(BIN)/pytest -m thorough
	$(TRACKERS)/bin/python -m pytest tests/publishing

# Only the test scripts get it on their path, so that the stacks run as they do in `make test`.
$(TRITON)/installed:
	$(BIN)/python -m pip install --quiet --no-compile --upgrade --target $(TRITON) triton==3.7.1
	touch $@

# The oldest torch that a script may use. It has no wheel for Python 3.13, and its test then skips.
$(OLDEST_TORCH)/installed:
	$(BIN)/python -m venv --clear $(OLDEST_TORCH)
	$(OLDEST_TORCH)/bin/pip install --quiet --no-compile 'torch==2.4.0; python_version < "3.13"' setuptools
	touch $@

# The trackers' requirements clash with the pins, so they go in front of .venv's packages.
$(TRACKERS)/installed: requirements/trackers.txt .venv/installed
	$(BIN)/python -m venv --clear $(TRACKERS)
	$(TRACKERS)/bin/pip install --quiet --requirement requirements/trackers.txt
	for version in $(OLDER_HUBS); do \
		$(TRACKERS)/bin/pip install --quiet --target $(TRACKERS)/hub-$$version \
			huggingface_hub==$$version || exit; \
	done
	$(BIN)/python -c 'import sys; print(*sys.path[1:], "$(CURDIR)", sep="\n")' \
		> "$$(echo $(TRACKERS)/lib/python*/site-packages)/borrowed.pth"
	touch $@

# With the torch that PYTHON has, or else with that of `make setup`. REHEARSE=1 uses the CPU.
gpu:
	@if $(PYTHON) -c 'import importlib.util, sys; sys.exit(not importlib.util.find_spec("torch"))'; \
	then $(MAKE) gpu-environment; \
	else $(MAKE) setup && $(MAKE) gpu-environment PYTHON=$(BIN)/python; fi
	$(MAKE) --jobs=1 --keep-going $(addprefix gpu-,$(PARTS))

gpu-%:
	BENCH_TEST_REHEARSE=$(REHEARSE) PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 \
		$(GPU_VENV)/bin/python -m pytest -m 'gpu(part="$*")' tests/test_gpu.py

# An environment that borrows PYTHON's packages and adds only those that are missing, from the
# folder WHEELS if one is given. --system-site-packages cannot borrow from a virtual environment.
# It is kept for as long as it borrows the same, so that the parts can be run one at a time.
gpu-environment gpu-install: PIP := $(GPU_VENV)/bin/python -m pip install --quiet --no-build-isolation
gpu-environment gpu-install: OFFLINE := $(if $(WHEELS),PIP_NO_INDEX=1 PIP_FIND_LINKS="$(abspath $(WHEELS))")
gpu-environment: BORROWED := $(PYTHON) -c 'import sys; print(*sys.path[1:], sep="\n")'
gpu-environment:
	@test -n "$(REHEARSE)" || $(PYTHON) -c 'import sys, torch; torch.cuda.is_available() or sys.exit( \
		f"torch {torch.__version__} of {sys.executable} sees no CUDA GPU. Name another " \
		"interpreter with make gpu PYTHON=PATH, or try the tests on the CPU with REHEARSE=1.")'
	test "$$($(BORROWED))" = "$$(cat $(GPU_VENV)/lib/python*/site-packages/borrowed.pth 2> /dev/null)" \
		|| $(PYTHON) -m venv --clear --without-pip $(GPU_VENV)
	$(BORROWED) > "$$(echo $(GPU_VENV)/lib/python*/site-packages)/borrowed.pth"
	$(OFFLINE) $(PIP) 'setuptools>=70.1' 'pytest>=8.3' hypothesis
	$(OFFLINE) $(PIP) --editable .
	$(PYTHON) -c 'import triton' 2> /dev/null \
		|| $(OFFLINE) $(MAKE) $(TRITON)/installed BIN=$(GPU_VENV)/bin || echo "Going on without Triton."

gpu-install:
	$(OFFLINE) $(PIP) --editable '.[accelerate]' || echo "Going on without Accelerate and the Trainer."
	$(OFFLINE) $(PIP) --editable '.[deepspeed]' || echo "Going on without DeepSpeed."
	$(OFFLINE) $(GPU_VENV)/bin/bench setup horovod || echo "Going on without Horovod."

setup: .venv/horovod

# For the tests of several hosts, which skip without these packages and for anyone but root.
system-packages:
	@if [ "$$(id -u)" = 0 ] && command -v apt-get > /dev/null \
		&& ! (command -v slurmctld && command -v slurmd && command -v tc) > /dev/null; then \
		apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -qq -y \
			--no-install-recommends iproute2 munge slurm-client slurmctld slurmd > /dev/null; \
	fi

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

pins:
	sed -i '/^[^#]/d' requirements/pinned.txt
	$(BIN)/pip freeze --all --exclude-editable --exclude horovod --exclude pip \
		| sed 's/+[a-z0-9]*$$//' >> requirements/pinned.txt

.venv/installed: pyproject.toml requirements/pinned.txt
	@version=$$($(PYTHON) -c 'import sys; print("%d.%d" % sys.version_info[:2])') \
	&& case " $(PINNED_PYTHONS) " in *" $$version "*) ;; *) \
		echo "$(PYTHON) is Python $$version, and requirements/pinned.txt covers only" \
			"$(PINNED_PYTHONS). Name one of those, as in: make PYTHON=python3.13" >&2; exit 1;; \
	esac
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --requirement requirements/pinned.txt
	@# pip would compile on one core. A few packaged files are for other Pythons and do not compile.
	$(BIN)/python -m compileall -qq -j0 -x /tests/ .venv/lib bench runners || true
	$(BIN)/pip install --quiet --no-deps --no-build-isolation --editable .
	touch $@

.venv/horovod: .venv/installed
	$(BIN)/bench setup horovod
	touch $@

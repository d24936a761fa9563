PYTHON ?= python3
VENV ?= .venv
NAME = pull contents network scaling warm imports environments build site files workflow
EXTRA = test
SECONDS = 180
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip --disable-pip-version-check -qq

.PHONY: test lint pytest lab demo bench fuzz clean

test: lint pytest

lint: $(VENV)/.has-lint $(VENV)/.has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

pytest: $(VENV)/.has-$(EXTRA)
	$(BIN)/python -m tests.lab.setup $(filter --sample,$(ARGS))
	$(BIN)/python -m pytest -q -n auto --maxprocesses 4 --dist loadgroup $(ARGS)

lab:
	sh tests/lab/root.sh

demo: export DEMO_IMAGE = $(value IMAGE)
demo: $(VENV)/.has-runtime
	@$(BIN)/python -m tests.lab.demo

bench: $(VENV)/.has-test
	$(BIN)/python -m tests.lab.setup
	$(if $(filter pull contents network shares imports environments workflow build,$(NAME)),$(BIN)/python -m benchmarks.reference_image)
	set -e; for name in $(NAME); do $(BIN)/python -m benchmarks.$$name $(ARGS); done

fuzz: $(VENV)/.has-test
	$(BIN)/python -m tests.fuzz $(SECONDS) $(ARGS)

clean:
	rm -rf .venv* build dist *.egg-info .*_cache

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)
	$(PIP) install 'pip>=22.3'

# UV names a uv, which installs ten times as fast. It ignores pip's settings, so pip gets a try after it.
$(VENV)/.has-%: setup.cfg | $(BIN)/pip
	$(if $(UV),$(UV) pip install -q --python $(BIN)/python -e '.[$*]' ||) $(PIP) install -e '.[$*]'
	@touch $@

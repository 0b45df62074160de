PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip --quiet --disable-pip-version-check
PACKAGES := api domain store projections adapters replay messages testkit ops
# The editable install is a tree of links, so it is redone when a file is added or removed.
LAYOUT = $(shell find $(PACKAGES) -type f -not -path '*/__pycache__/*' | sort | cat - pyproject.toml | cksum)
UPDATE_LINKS = if [ "$(LAYOUT)" != "$$(cat .venv/layout 2>/dev/null)" ]; then \
	$(PIP) install --no-deps --no-build-isolation -e . --config-settings editable_mode=strict && \
	echo "$(LAYOUT)" > .venv/layout; \
fi
FAST_TESTS := $(addprefix tests/,domain store projections replay messages adapters/qa) $(wildcard tests/adapters/test_*.py)
SLOW_TESTS := $(addprefix tests/,store/test_processes.py store/test_sqlite_files.py messages/integrations \
	messages/live/test_crashes.py)

.PHONY: demo test test-fast check format docs bench install bytecode clean

demo: .venv/base
	@$(UPDATE_LINKS)
	@$(BIN)/sendledger demo

test: bytecode .venv/synapse/ready
	$(BIN)/pytest -n 3 --dist loadgroup $(ARGS)

test-fast: bytecode
	$(BIN)/pytest -n 2 -m "not postgres" $(FAST_TESTS) $(addprefix --ignore=,$(SLOW_TESTS)) $(ARGS)

check: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p sendledger
	$(BIN)/lint-imports --no-cache

format: install
	$(BIN)/ruff check --fix --quiet --exit-zero .
	$(BIN)/ruff format .

docs: install
	$(BIN)/python -m tests.system.docs.generated
	$(BIN)/python -m docsite

bench: install .venv/bench
	$(BIN)/python -m benchmarks $(ARGS)

install: .venv/dev
	@$(UPDATE_LINKS)

# With PYTHONDONTWRITEBYTECODE set, each of the tests' many processes would compile these sources again.
bytecode: install
	@$(BIN)/python -m compileall -q build/__editable__.* tests

# Each stamp file is named after the extra that it installs. `base` installs none.
.venv/base .venv/dev .venv/bench: .venv/%: pyproject.toml constraints.txt | $(BIN)/pip
	$(PIP) install -c constraints.txt setuptools
	$(PIP) install -c constraints.txt --no-build-isolation -e '.$(filter-out [base],[$*])' --config-settings editable_mode=strict
	@echo "$(LAYOUT)" > .venv/layout
	@touch $@

.venv/synapse/ready: tests/support/synapse.txt | $(BIN)/pip
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/pip --quiet --disable-pip-version-check install -r $<
	@touch $@

$(BIN)/pip:
	$(PYTHON) -m venv .venv

clean:
	rm -rf .venv build *.egg-info .mypy_cache .ruff_cache .pytest_cache .hypothesis

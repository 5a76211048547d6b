# Each target sets up what it needs, in a virtual environment in this folder.
PYTHON ?= python3
VENV ?= .venv
RUN := $(VENV)/bin/python
BUILD_INPUTS := pyproject.toml setup.py $(wildcard $(addprefix circuits/native/src/*.,cc h inc))
# One install serves both, since each builds the kernel, and mypy reads the integrations.
TOOLS := $(VENV)/.with-test,lint
PYTEST := $(RUN) -m pytest --numprocesses auto --maxprocesses 8 --dist worksteal

.PHONY: demo check test test-slow test-optimised hunt lint bench sanitize clean
.PRECIOUS: $(VENV)/.with-%

demo: $(VENV)/.with-examples
	$(RUN) -m examples.lynx_hare
	$(RUN) -m examples.vqe_lih

check: lint
	$(PYTEST) -m "quick and not slow" $(ARGS)

test: $(TOOLS)
	$(PYTEST) -m "not slow" $(ARGS)

test-slow: $(TOOLS)
	$(PYTEST) -m "slow and not optimised" $(ARGS)

test-optimised: $(TOOLS)
	$(PYTEST) -m optimised --optimised $(ARGS)

hunt: $(TOOLS)
	$(RUN) -m tests.solvers.hunt $(ARGS)

lint: $(TOOLS)
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(VENV)/bin/lint-imports --no-cache
	$(RUN) -m mypy

bench: $(VENV)/.with-bench
	-@$(MAKE) $(VENV)-mindquantum/.installed
	MINDQUANTUM_PYTHON=$(VENV)-mindquantum/bin/python $(RUN) -m benchmarks $(ARGS)

# This peer has no build for Python 3.12. Without 3.11 it is left out, and the table says so.
$(VENV)-mindquantum/.installed:
	python3.11 -m venv $(@D)
	$(@D)/bin/python -m pip install mindquantum
	@touch $@

sanitize: $(TOOLS)
	PYTHON=$(RUN) bash .ci/sanitize

clean:
	rm -rf $(VENV) $(VENV)-mindquantum build dist out *.egg-info circuits/*/_kernel*

$(RUN):
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("adjoint needs Python 3.11 or later, not " + sys.version.split()[0] + ". Run make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.with-%: $(BUILD_INPUTS) | $(RUN)
	$(RUN) -m pip install --editable ".[$*]"
	@touch $@

# The first interpreter that is Python 3.15 or later. With none on PATH, uv can download one.
PYTHON ?= $(shell \
  for python in python3 python3.15 python; do \
    $$python -c 'import sys; sys.exit(sys.version_info < (3, 15))' 2>/dev/null && echo $$python && exit; \
  done; \
  command -v uv >/dev/null && uv python install --quiet --no-bin 3.15 && uv python find --system 3.15)
MISSING_PYTHON := anvil needs Python 3.15: install it from python.org, or install uv and make will fetch it
RUN := .venv/run
DEV := .venv/dev

.PHONY: run test test-real test-harnesses lint coverage bench soak fuzz

run: $(RUN)/installed
	$(RUN)/bin/anvil up $(ARGS)

test: $(DEV)/installed
	$(DEV)/bin/python -m pytest -n auto $(ARGS)
	$(DEV)/bin/python -m twisted.trial tests.service.test_twistd tests.api.test_inference

test-real: $(DEV)/installed
	$(DEV)/bin/python -m pytest tests/real $(ARGS)

test-harnesses: $(DEV)/installed
	$(DEV)/bin/python -m tests.real_harnesses $(ARGS)

lint: $(DEV)/installed
	$(DEV)/bin/ruff check .
	$(DEV)/bin/ruff format --check .
	$(DEV)/bin/mypy
	$(DEV)/bin/lint-imports

coverage: $(DEV)/installed
	$(DEV)/bin/coverage erase
	$(DEV)/bin/coverage run -m pytest -n auto
	$(DEV)/bin/coverage combine -q
	$(DEV)/bin/coverage report --skip-covered --fail-under=90

bench: $(DEV)/installed
	$(DEV)/bin/python -m benchmarks.relay $(ARGS)

soak: $(DEV)/installed
	$(DEV)/bin/python -m benchmarks.soak $(ARGS)

fuzz: $(DEV)/installed
	HYPOTHESIS_PROFILE=long $(DEV)/bin/python -m pytest -n auto -m hypothesis $(ARGS)

$(RUN)/installed: EXTRAS = engine
$(DEV)/installed: EXTRAS = test,lint
%/installed: pyproject.toml
	$(or $(PYTHON),$(error $(MISSING_PYTHON))) -m venv --clear $*
	$*/bin/pip install --quiet --editable '.[$(EXTRAS)]'
	touch $@

PYTHON ?= python3
VENV ?= .venv
# cuda12, cuda13, or nothing where there is no NVIDIA driver.
CUDA ?= $(shell $(PYTHON) -I embedgpu/backends/gpu/driver.py)
# A further extra: `make test MORE=peers` also tests against the real fastText.
MORE ?=
comma := ,

.PHONY: demo install test

demo: $(VENV)/installed
	$(VENV)/bin/embedgpu demo

install: $(VENV)/installed

test: $(VENV)/installed
	$(VENV)/bin/pytest --numprocesses auto --dist worksteal

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --editable '.[test$(addprefix $(comma),$(CUDA))$(addprefix $(comma),$(MORE))]'
	touch $@

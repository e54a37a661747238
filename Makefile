# Every target sets up what it needs in $(VENV). STACK names the torch release: 2.9 is the oldest
# that is supported, and 2.14 the newest.
PYTHON ?= python3
STACK ?= 2.13

ifeq ($(STACK),2.13)
VENV ?= .venv
TORCH = 2.13.0
FBGEMM = 1.8.0
TORCHREC = 1.8.0
TRITON = triton==3.7.1
else ifeq ($(STACK),2.14)
VENV ?= .venv-2.14
TORCH = 2.14.1
FBGEMM = 1.9.0
TORCHREC = 1.9.2
TRITON = triton==3.8.0
else ifeq ($(STACK),2.9)
VENV ?= .venv-2.9
TORCH = 2.9.1
FBGEMM = 1.4.2
FBGEMM_CUDA = 1.4.0
TORCHREC = 1.4.0
TORCHREC_NEEDS = iopath
TRITON = triton==3.5.1
else
$(error STACK must be 2.9, 2.13 or 2.14)
endif
FBGEMM_CUDA ?= $(FBGEMM)

# The two FBGEMM builds share one folder, and the CUDA one fails to import without a driver.
ifeq ($(shell nvidia-smi -L >/dev/null 2>&1 && echo driver),driver)
BUILD = fbgemm-gpu==$(FBGEMM_CUDA) torchrec==$(TORCHREC) -e ".[cuda]"
else
BUILD = fbgemm-gpu-cpu==$(FBGEMM) torchmetrics==1.0.3 $(TORCHREC_NEEDS) -e ".[cpu]"
endif

PY = $(VENV)/bin/python
PIP = $(PY) -m pip install --quiet --no-warn-conflicts

.PHONY: demo test lint bench

demo: $(VENV)/.base-$(STACK)
	$(PY) examples/demo.py $(ARGS)

# Idle OpenMP threads would spin on the core that the other worker needs. The tests start many
# interpreters, which would each compile the source again without its bytecode.
test: $(VENV)/.dev-$(STACK)
	OMP_WAIT_POLICY=passive PYTHONDONTWRITEBYTECODE= $(PY) -m pytest -n 2 --dist loadfile $(ARGS)

lint: $(VENV)/.dev-$(STACK)
	$(PY) -m ruff check .
	$(PY) -m ruff format --check .
	$(PY) -m mypy

bench: $(VENV)/.dev-$(STACK)
	$(PY) -m benchmarks $(ARGS)

$(VENV)/.base-$(STACK): pyproject.toml
	test -x $(PY) || $(PYTHON) -m venv $(VENV)
	$(PIP) torch==$(TORCH) $(BUILD) -e ".[logs]"
	$(PIP) --no-deps torchrec==$(TORCHREC)
	touch $@

$(VENV)/.dev-$(STACK): $(VENV)/.base-$(STACK)
	$(PIP) $(TRITON) -e ".[dev]"
	touch $@

# make demo       train a small GPT beside plain attention
# make test       every test; test-cpp and test-python run one half
# make bench      speed and memory beside the peers
# make dist       an sdist and a wheel, in dist/
# make manylinux  a wheel for glibc 2.28 and later, in dist/manylinux/
# make lint       check formatting, clang-tidy, ruff and mypy; make format mends the formatting
#
# Each target first installs what it needs into .venv. With PYTHON=<interpreter> it uses that
# interpreter's packages instead, and installs and downloads nothing. ARGS goes to the program.

BUILD ?= build/dev
JOBS ?= $(shell nproc)

ifeq ($(origin PYTHON),command line)
  needs :=
  online := OFF
else
  PYTHON := $(CURDIR)/.venv/bin/python
  needs = $(addprefix .venv/installed-,$(1))
  online := ON
endif

interpreter := $(shell command -v "$(PYTHON)" || echo "$(PYTHON)")
export PATH := $(shell dirname "$(interpreter)"):$(PATH)
export PYTHONPATH := $(CURDIR)/python$(if $(PYTHONPATH),:$(PYTHONPATH))

configure = cmake -S . -B $(BUILD) -G Ninja --log-level=WARNING \
  -DTILEWISE_PYTHON=ON "-DPython_EXECUTABLE=$(interpreter)" -DTILEWISE_FETCH_GOOGLETEST=$(online)
cpp_files = $(shell find include src python tests examples .ci \
  -name '*.h' -o -name '*.cpp' -o -name '*.c' -o -name '*.cuh')

.NOTPARALLEL:
.PHONY: build dist demo bench test test-cpp test-python test-install test-oldest-nvrtc
.PHONY: test-gpu-sanitizers lint lint-python lint-cpp format clean

build: $(call needs,build run)
	$(configure)
	cmake --build $(BUILD) -j $(JOBS) --target _core

demo: build
	"$(PYTHON)" examples/train_gpt.py $(ARGS)

bench: build
	"$(PYTHON)" -m tilewise bench $(ARGS)

test: test-cpp test-python

test-cpp: $(call needs,build run)
	$(configure) -DTILEWISE_TESTS=ON
	cmake --build $(BUILD) -j $(JOBS)
	ctest --test-dir $(BUILD) -j $(JOBS) --output-on-failure

test-python: build $(call needs,test)
	"$(PYTHON)" -m pytest $(ARGS)

# The kernels for each GPU but Hopper, under the oldest compiler that is supported.
test-oldest-nvrtc: $(call needs,pip build run)
	"$(PYTHON)" -m pip install --quiet --upgrade --target build/nvrtc "nvidia-cuda-nvrtc-cu12==12.4.*"
	$(configure) -DTILEWISE_TESTS=ON
	cmake --build $(BUILD) -j $(JOBS) --target tilewise_tests
	TILEWISE_NVRTC=$(CURDIR)/build/nvrtc/nvidia/cuda_nvrtc/lib/libnvrtc.so.12 \
	  $(BUILD)/tilewise_tests --gtest_brief=1 --gtest_filter='AmpereKernels.Compile*'

test-gpu-sanitizers: build
	"$(PYTHON)" tests/python/sanitize.py $(ARGS)

# The wheel is built from the sdist, so this checks both.
dist: $(call needs,pip)
	rm -rf dist
	"$(PYTHON)" -m venv --clear build/packager
	build/packager/bin/pip install --quiet build
	build/packager/bin/python -m build --outdir dist .

# What a user does: pip install into a new environment, then call from outside the checkout.
dist test-install: export PYTHONPATH :=
test-install: dist
	"$(PYTHON)" -m venv --clear build/installed
	build/installed/bin/pip install --quiet dist/*.whl
	build/installed/bin/tilewise info
	build/installed/bin/python -I examples/numpy_arrays.py

lint: lint-python lint-cpp

lint-python: $(call needs,run lint)
	ruff format --check
	ruff check
	mypy

lint-cpp: $(call needs,build lint)
	@clang-format --dry-run --Werror $(cpp_files)
	$(configure) -DTILEWISE_TESTS=ON
	"$(PYTHON)" .ci/tidy.py $(BUILD) --jobs $(JOBS) $(ARGS)

format: $(call needs,lint)
	@clang-format -i $(cpp_files)
	ruff check --fix --select I
	ruff format

clean:
	rm -rf $(BUILD) python/tilewise/_core.*.so

include tests/cpp/cpu/cpu.mk
include cmake/manylinux.mk

.venv/installed-pip:
	python3 -m venv .venv
	"$(PYTHON)" -m pip install --quiet "pip>=25.1"
	touch $@

# One dependency group of pyproject.toml.
.venv/installed-%: pyproject.toml .venv/installed-pip
	"$(PYTHON)" -m pip install --no-compile --group $*
	touch $@

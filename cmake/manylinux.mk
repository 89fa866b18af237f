# A wheel for x86-64 Linux with glibc 2.28 or later, built on any Linux. It needs micromamba, which
# fetches a compiler for that glibc. The main Makefile includes this.

toolchain := $(CURDIR)/build/manylinux
old_system := $(toolchain)/x86_64-conda-linux-gnu/sysroot/lib64
old_python := $(old_system)/ld-linux-x86-64.so.2 --library-path $(old_system):$(toolchain)/lib \
  $(toolchain)/bin/python -I
PYTHON_VERSION ?= $(shell python3 -c 'import sysconfig; print(sysconfig.get_python_version())')

.PHONY: manylinux

# The C++ library is linked in, and hidden. libgomp is not: two OpenMP runtimes in one process
# would fight over the cores. The compiler's own folder is taken off the library path. Last, the
# wheel is called under the old glibc itself.
manylinux: export PYTHONPATH :=
manylinux: export PATH := $(toolchain)/bin:$(PATH)
manylinux:
	rm -rf $(toolchain)
	micromamba create --yes --quiet --prefix $(toolchain) --override-channels --channel conda-forge \
	  gxx_linux-64=13 sysroot_linux-64=2.28 python=$(PYTHON_VERSION) pip patchelf
	$(toolchain)/bin/pip install --quiet build wheel auditwheel
	CXX=x86_64-conda-linux-gnu-g++ LDFLAGS="-static-libstdc++ -Wl,--exclude-libs,ALL" \
	  $(toolchain)/bin/python -m build --outdir $(toolchain)/built .
	$(toolchain)/bin/wheel unpack --dest $(toolchain)/unpacked $(toolchain)/built/*.whl
	$(toolchain)/bin/patchelf --remove-rpath $(toolchain)/unpacked/*/tilewise/_core.*.so
	$(toolchain)/bin/wheel pack --dest-dir $(toolchain)/built $(toolchain)/unpacked/*
	$(toolchain)/bin/auditwheel repair --plat manylinux_2_28_x86_64 --exclude libgomp.so.1 \
	  --wheel-dir $(toolchain)/tagged $(toolchain)/built/*.whl
	$(old_python) -m pip install --quiet $(toolchain)/tagged/*.whl
	$(old_python) -c 'import os; assert os.confstr("CS_GNU_LIBC_VERSION") == "glibc 2.28"'
	$(old_python) -m tilewise info
	$(old_python) examples/numpy_arrays.py
	install -D --mode 644 --target-directory dist/manylinux $(toolchain)/tagged/*.whl

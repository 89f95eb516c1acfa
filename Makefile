# Every target sets up what it needs. The modules are compiled once, in place, and then installed
# into a virtual environment for each MPI library.
PYTHON ?= python3
MPI ?= mpich
# More packages for the MPICH environment. Tests that need torch, say, are skipped without it.
# `torch` brings what the GPT-2 example needs too, `cupy` NCCL and cuda.h, and `arrays` other
# libraries' kinds of array. `trainers` is `torch`, with the frameworks on top of it and what its own
# tests need. `all` is everything.
WITH ?=
TORCH := torch==2.13.0 transformers --requirement examples/serve_gpt2/requirements.txt
TRAINERS := accelerate lightning transformers expecttest
# 5.5 GB, so it has an environment of its own, which only test-all makes.
NEWEST_TORCH := torch==2.14.1
CUPY := cupy-cuda13x nvidia-nccl-cu13 nvidia-cuda-runtime
ARRAYS := astropy pint unyt jax
# How many steps run side by side. The tests sleep a lot, so it pays to have more than cores.
JOBS ?= 4
# The two ends of the supported range, for test-install.
OLDEST_PYTHON ?= $(PYTHON)
NEWEST_PYTHON ?= $(PYTHON)

VENV := .venv-$(MPI)
SOURCES := pyproject.toml setup.py \
	$(shell find aiocoll transports -name '*.p[xy][dix]' ! -name '*.pyi' -o -name '*.[ch]')
SUITES := test-host-2 test-host-1 test-mpich test-openmpi test-network test-huge
# The tests without MPI run in two halves, so that neither is left to finish alone.
FIRST_HALF := tests/arrays tests/device tests/faults tests/package tests/plans tests/transports
NOT_HUGE := --ignore tests/arrays/test_huge.py
LEFT_OUT := and not thorough
LEFT_OUT_OVER_TCP := -k 'conformance or not tcp_mixed_will_do'
LEFT_OUT_UNDER_MPI = -k 'conformance or not $(filter-out $*,mpich openmpi)_will_do'

SHELL := bash
.SHELLFLAGS := -e -o pipefail -c
SIDE_BY_SIDE = --jobs=$(JOBS) --keep-going --no-print-directory
# Steps that run side by side put their name before each line.
LABELLED = 2>&1 | sed --unbuffered 's/^/[$@] /'
INSTALL = flock $(@D)/lock $(@D)/bin/pip install --quiet --no-compile --disable-pip-version-check
PYTEST = bin/pytest -q -o cache_dir=.pytest_cache/$@ --durations=5
PRINT_BUILD_REQUIREMENTS = import sys, tomllib; \
	print(*tomllib.load(sys.stdin.buffer)["build-system"]["requires"], sep="\n")

# Open MPI refuses root, the usual user in a container, and more ranks than cores.
export OMPI_ALLOW_RUN_AS_ROOT := 1
export OMPI_ALLOW_RUN_AS_ROOT_CONFIRM := 1
export PRTE_MCA_rmaps_default_mapping_policy := :oversubscribe
export OPENBLAS_NUM_THREADS := 1
# The tests start hundreds of processes, and each would otherwise compile its imports again.
unexport PYTHONDONTWRITEBYTECODE
# In a virtual machine, page faults are a fifth of the start of each.
test test-all check: export GLIBC_TUNABLES ?= glibc.malloc.hugetlb=1

.PHONY: demo test test-all check $(SUITES) test-install test-gpu lint docs bench faults sanitize dist \
	clean environments .venv-mpich/with test-torch-newest
.SECONDARY:
.DELETE_ON_ERROR:

demo: $(VENV)/installed
	$(VENV)/bin/mpirun -n 2 $(VENV)/bin/python examples/train_digits.py

test:
	@$(MAKE) $(SIDE_BY_SIDE) $(SUITES)

test-all:
	@$(MAKE) test WITH=all LEFT_OUT= LEFT_OUT_OVER_TCP= LEFT_OUT_UNDER_MPI= \
		SUITES='$(SUITES) test-torch-newest'

# All that CI does. The longest steps come first.
check:
	@$(MAKE) $(SIDE_BY_SIDE) $(SUITES) test-install lint docs

# Both, for every suite: some tests set one MPI's launcher against the other's library.
environments: $(foreach mpi,mpich openmpi,.venv-$(mpi)/installed .venv-$(mpi)/tools) .venv-mpich/with

.venv-mpich/with: .venv-mpich/pyvenv.cfg
	$(if $(WITH),$(INSTALL) $(patsubst cupy,$(CUPY),$(patsubst torch,$(TORCH),\
		$(patsubst trainers,torch $(TRAINERS),\
		$(patsubst arrays,$(ARRAYS),$(WITH:all=trainers cupy arrays))))))

.venv-torch-newest/installed: .venv-torch-newest/pyvenv.cfg build/editable/built requirements-dev.txt
	$(INSTALL) --force-reinstall --no-deps build/editable/*.whl
	$(INSTALL) "$$(echo build/editable/*.whl)[mpich]" $(NEWEST_TORCH) $(TRAINERS) \
		--requirement requirements-dev.txt
	touch $@

test-torch-newest: .venv-torch-newest/installed
	@.venv-torch-newest/$(PYTEST) tests/torch_backend $(LABELLED)

test-host-1: environments
	@.venv-mpich/$(PYTEST) -m 'not mpi $(LEFT_OUT)' $(NOT_HUGE) $(LEFT_OUT_OVER_TCP) \
		$(FIRST_HALF) $(LABELLED)

test-host-2: environments
	@.venv-mpich/$(PYTEST) -m 'not mpi $(LEFT_OUT)' $(NOT_HUGE) $(LEFT_OUT_OVER_TCP) \
		$(addprefix --ignore=,$(FIRST_HALF) tests/network) $(LABELLED)

test-network: environments
	@.venv-mpich/$(PYTEST) -m 'not mpi $(LEFT_OUT)' tests/network $(LABELLED)

test-mpich test-openmpi: test-%: environments
	@.venv-$*/$(PYTEST) -m 'mpi $(LEFT_OUT)' $(NOT_HUGE) \
		$(LEFT_OUT_UNDER_MPI) $(LABELLED)

# By itself, so that no two run at once: each takes 12 GiB.
test-huge: environments
	@.venv-mpich/$(PYTEST) tests/arrays/test_huge.py $(LABELLED)

test-install: .venv-build/tools
	@.venv-build/bin/python tests/install.py --oldest $(OLDEST_PYTHON) --newest $(NEWEST_PYTHON) \
		$(LABELLED)

# On a machine with a GPU. It needs no MPI and no network.
test-gpu:
	tests/gpu/run

lint: .venv-mpich/installed .venv-mpich/tools .venv-mpich/with
	@.venv-mpich/bin/ruff check $(LABELLED)
	@.venv-mpich/bin/ruff format --check $(LABELLED)
	@PATH=.venv-mpich/bin:$$PATH cython-lint $(filter %.pyx %.pxd %.pxi,$(SOURCES)) $(LABELLED)
	@# On a copy that is laid out as it installs, with transports/ inside the package.
	@rm -rf build/typing && mkdir -p build/typing
	@cp -rp aiocoll pyproject.toml build/typing && cp -rp transports build/typing/aiocoll
	@cd build/typing && ../../.venv-mpich/bin/mypy --cache-dir ../../.mypy_cache aiocoll $(LABELLED)

# Afresh each time, since Sphinx reports a page's broken links only when it writes that page.
docs: $(VENV)/installed $(VENV)/sphinx
	@rm -rf build/docs
	@$(VENV)/bin/sphinx-build --quiet --fail-on-warning --doctree-dir build/docs/.doctrees \
		docs build/docs $(LABELLED)
	@echo 'The manual is at build/docs/index.html'

$(VENV)/sphinx: $(VENV)/pyvenv.cfg docs/requirements.txt
	$(INSTALL) --requirement docs/requirements.txt
	touch $@

# Intel's MPI is only for comparison, and only for x86-64.
RIVALS := .venv-mpich .venv-openmpi $(if $(filter x86_64,$(shell uname -m)),.venv-impi)

.venv-impi/installed: .venv-impi/pyvenv.cfg build/editable/built
	$(INSTALL) --force-reinstall --no-deps build/editable/*.whl
	$(INSTALL) build/editable/*.whl impi-rt
	touch $@

bench: $(VENV)/tools $(RIVALS:=/installed)
	$(VENV)/bin/python benchmarks/against_mpi.py $(RIVALS) --save build/bench
	$(VENV)/bin/mpirun -n 2 $(VENV)/bin/python benchmarks/variants.py
	$(VENV)/bin/mpirun -n 2 $(VENV)/bin/python benchmarks/programs.py
	$(VENV)/bin/mpirun -n 2 $(VENV)/bin/python benchmarks/trees.py
	$(VENV)/bin/python benchmarks/start_up.py
	AIOCOLL_TRANSPORT=tcp $(VENV)/bin/aiocoll run -n 2 benchmarks/accepting.py
	$(VENV)/bin/aiocoll run -n 2 benchmarks/responsiveness.py
	$(VENV)/bin/aiocoll run -n 2 benchmarks/endurance.py
	$(VENV)/bin/aiocoll run -n 3 benchmarks/scaling.py
	$(VENV)/bin/aiocoll run -n 8 benchmarks/memory.py
	$(VENV)/bin/aiocoll run -n 2 benchmarks/device_overhead.py
	$(VENV)/bin/python benchmarks/graphs.py

faults: .venv-mpich/installed .venv-openmpi/installed
	$(VENV)/bin/python tests/faults/drive.py --faults 1000
	.venv-openmpi/bin/python tests/faults/drive.py --faults 300 --mpi
	.venv-mpich/bin/python tests/faults/drive.py --faults 300 --mpi
	$(VENV)/bin/python tests/faults/drive.py --faults 300 --device
	$(VENV)/bin/python tests/network/churn.py --faults 1000
	$(VENV)/bin/python tests/network/churn.py --faults 500 --rejoins

sanitize: $(VENV)/installed $(VENV)/tools
	tests/sanitize address $(VENV)
	tests/sanitize thread $(VENV)

# An sdist, and a wheel for this machine that is built from it.
dist: .venv-build/tools
	.venv-build/bin/python -m build

clean:
	rm -rf .venv-* build dist *.egg-info
	find aiocoll transports -name '*.so' -delete

.venv-%/pyvenv.cfg:
	$(PYTHON) -m venv $(@D)

.venv-build/tools: .venv-build/pyvenv.cfg pyproject.toml
	$(@D)/bin/python -c '$(PRINT_BUILD_REQUIREMENTS)' < pyproject.toml > $(@D)/requirements.txt
	$(INSTALL) --upgrade pip build --requirement $(@D)/requirements.txt
	touch $@

# What `pip install --editable` would build, once for all the environments. CPPFLAGS=-g adds
# debugging information, which is slow to make.
build/editable/built: .venv-build/tools $(SOURCES)
	rm -rf $(@D) && mkdir -p $(@D)
	CPPFLAGS="-g0 $$CPPFLAGS" .venv-build/bin/python -c \
		'from setuptools import build_meta; build_meta.build_editable("$(@D)")' \
		> $(@D)/log 2>&1 || { cat $(@D)/log; exit 1; }
	touch $@

.venv-%/installed: .venv-%/pyvenv.cfg build/editable/built
	$(INSTALL) --force-reinstall --no-deps build/editable/*.whl
	$(INSTALL) "$$(echo build/editable/*.whl)[$*,examples]"
	touch $@

.venv-mpich/tools .venv-openmpi/tools: .venv-%/tools: .venv-%/pyvenv.cfg requirements-dev.txt
	$(INSTALL) --requirement requirements-dev.txt
	touch $@

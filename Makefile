# Every target sets up what it needs, in a virtual environment for each MPI library.
PYTHON ?= python3
MPI ?= mpich
# More packages for the test environment. Tests of torch tensors are skipped without torch.
WITH ?=

VENV := .venv-$(MPI)
SOURCES := pyproject.toml setup.py \
	$(shell find aiocoll transports -name '*.p[xy][dix]' ! -name '*.pyi' -o -name '*.[ch]')

# Open MPI refuses root, the usual user in a container, and more ranks than cores.
export OMPI_ALLOW_RUN_AS_ROOT := 1
export OMPI_ALLOW_RUN_AS_ROOT_CONFIRM := 1
export PRTE_MCA_rmaps_default_mapping_policy := :oversubscribe
export OPENBLAS_NUM_THREADS := 1
# The tests start hundreds of processes, and each would otherwise compile its imports again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint bench faults sanitize clean
.SECONDARY:

demo: $(VENV)/installed
	$(VENV)/bin/mpirun -n 2 $(VENV)/bin/python examples/train_digits.py

# Everything under MPICH; then all that involves MPI again, under Open MPI.
test: .venv-mpich/tools .venv-openmpi/tools
	$(if $(WITH),.venv-mpich/bin/pip install --quiet --no-compile $(WITH))
	.venv-mpich/bin/pytest
	.venv-openmpi/bin/pytest -m mpi

lint: $(VENV)/tools
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	PATH=$(VENV)/bin:$$PATH cython-lint $(filter %.pyx %.pxd %.pxi,$(SOURCES))
	$(VENV)/bin/mypy aiocoll transports

bench: $(VENV)/installed
	$(VENV)/bin/aiocoll bench --compare
	$(VENV)/bin/aiocoll run -n 2 benchmarks/responsiveness.py
	$(VENV)/bin/aiocoll run -n 2 benchmarks/endurance.py

faults: $(VENV)/installed
	$(VENV)/bin/python tests/faults/drive.py --faults 1000

sanitize: $(VENV)/tools
	tests/sanitize address $(VENV)
	tests/sanitize thread $(VENV)

clean:
	rm -rf .venv-* build *.egg-info
	find aiocoll transports -name '*.so' -delete

.venv-%/installed: $(SOURCES)
	test -x .venv-$*/bin/pip || $(PYTHON) -m venv .venv-$*
	.venv-$*/bin/pip install --quiet --no-compile --editable '.[$*,examples]'
	touch $@

.venv-%/tools: .venv-%/installed requirements-dev.txt
	.venv-$*/bin/pip install --quiet --no-compile --requirement requirements-dev.txt
	touch $@

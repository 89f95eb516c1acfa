"""`make test-gpu` leaves no device test out."""

import runpy

from support import ROOT, TESTS


def test_each_file_of_device_tests_is_in_one_stage():
    script = runpy.run_path(str(TESTS / "gpu" / "stages.py"))
    stages = [stage for stage, names in script["STAGES"].items() if names is not None]
    staged = [ROOT / file for stage in stages for file in script["files_of"](stage)]
    marker = "pytest.mark" + ".gpu"  # In two, or this file would have it.
    marked = [file for file in TESTS.rglob("test_*.py") if marker in file.read_text()]
    assert sorted(staged) == sorted(file.resolve() for file in marked)

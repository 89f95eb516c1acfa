"""A third party can add a transport, and run the conformance suite on it."""

import os
import shutil
import subprocess
import sys

from support import TESTS


def test_a_transport_from_another_package_passes_the_suite(tmp_path):
    shutil.copy(TESTS / "support" / "socket_transport.py", tmp_path)
    package = tmp_path / "socket_transport-1.dist-info"
    package.mkdir()
    (package / "METADATA").write_text("Metadata-Version: 2.1\nName: socket-transport\nVersion: 1\n")
    (package / "entry_points.txt").write_text(
        "[aiocoll.transports]\nsockets = socket_transport:connect\n"
    )
    (tmp_path / "test_mine.py").write_text(
        "import pytest\n"
        "from aiocoll.testing.conformance import *\n"
        'pytestmark = pytest.mark.ranks(transport="sockets")\n'
    )
    finished = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:anyio", "-k", "2ranks or 3ranks"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": f"{tmp_path}:{os.environ.get('PYTHONPATH', '')}"},
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert finished.returncode == 0 and "skipped" not in finished.stdout, finished.stdout

"""What a user's type checker makes of aiocoll."""

import os
import subprocess
import sys
from pathlib import Path

import aiocoll

PROGRAM = """
from typing import assert_type

import numpy as np
from numpy.typing import NDArray

import aiocoll

Floats = NDArray[np.float32]
Integers = NDArray[np.int64]


async def main(world: aiocoll.ProcessGroup) -> str:
    x: Floats = np.ones(4, np.float32)
    y: Integers = np.ones(4, np.int64)
    assert_type(await world.all_reduce(x), Floats)
    assert_type(await world.all_reduce(y, aiocoll.ReduceOp.MAX, name="y"), Integers)
    assert_type(await world.all_reduce(x, out=y), Integers)
    assert_type(await world.all_reduce(float(world.rank), "avg"), float)
    assert_type(world.broadcast(x, 0).wait(), Floats)
    assert_type(await world.recv(y, aiocoll.ANY), Integers)
    assert_type(await world.all_reduce(x).then(lambda total: total.nbytes), int)
    assert_type(await world.split(0), aiocoll.ProcessGroup | None)

    # Strict mode reports each of these comments that is not needed.
    y = await world.all_reduce(x)  # type: ignore[arg-type]
    x = world.all_reduce(x)  # type: ignore[assignment]
    world.all_reduce(x, nmae="x")  # type: ignore[call-overload]
    world.broadcast(x, "0")  # type: ignore[arg-type]
    return "done"


assert_type(aiocoll.run(main, timeout=5), str)
aiocoll.run(main, timeout="5")  # type: ignore[arg-type]
"""


def test_results_have_the_arrays_type_and_mistakes_are_caught(tmp_path):
    (tmp_path / "job.py").write_text(PROGRAM)
    # mypy cannot follow an editable install. An ordinary one it must find by itself, by py.typed.
    home = Path(aiocoll.__file__).parent.parent
    search = {} if home.name == "site-packages" else {"MYPYPATH": str(home)}
    (tmp_path / "mypy.ini").write_text(
        "[mypy]\nstrict = True\nfollow_imports = silent\n[mypy-torch.*]\nfollow_imports = skip\n"
    )
    finished = subprocess.run(
        [sys.executable, "-m", "mypy", "job.py"],
        cwd=tmp_path,
        env=os.environ | search,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert finished.returncode == 0, finished.stdout + finished.stderr

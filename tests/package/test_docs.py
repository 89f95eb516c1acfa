"""Runs the snippets of README.md and docs/*.md, and follows their links.

    pytest tests/package/test_docs.py -k graphs.md      # one page

Each snippet runs in a new directory, which has `examples/` and the page's earlier `file=` snippets.

```python   A whole script, under `aiocoll run -n 2`. It must exit with 0, and print no traceback
            and no warning. It is skipped if it imports torch or transformers and they are missing.
            One that imports cupy gets the simulator, and one that imports mpi4py gets mpirun.
```sh       Commands for `bash -e`, with this environment's programs on PATH. Give no `$` prompt.
```text     Not run. Commands in an unlabelled or indented block are an error.

A comment on the line above the fence, which readers do not see, changes that:

    <!-- test: ranks=4 fails=MismatchError -->

ranks=N       That many ranks. 0 means plain `python`.
mpirun        Under mpirun.
keep-going    Under `aiocoll run --keep-going`.
gpu           With the simulated CuPy.
pytest        It is a test file, which pytest must pass.
notebook      It is a cell, which Jupyter runs. It is skipped without nbclient and ipykernel.
fails=TEXT    It must exit with another code than 0, and print TEXT.
warns         It may print warnings, as some frameworks always do.
fragment      It is the body of `async def main(world)`. `np`, `asyncio` and `aiocoll` are imported.
file=NAME     It is saved under that name for the page's later snippets. Any language will do.
module        With `file=`: it is not run by itself, because another snippet runs or imports it.
needs=A,B     It is skipped without those modules.
skip="WHY"    For commands that cannot run in a test, such as `sbatch` or `pip install`. Their
              syntax is still checked, and so are the options of any `aiocoll` among them.
output        On a ```text block: the previous snippet must print each of its lines. Order and
              spacing are free, and `...` stands for anything.

Further lines of the comment are a hidden preamble, in the snippet's own language:

    <!-- test: fragment
    gradient = np.ones(4)
    -->
"""

import math
import os
import re
import shlex
import subprocess
import sys
import textwrap
from importlib.util import find_spec
from pathlib import Path

import pytest
from support import MPI_ENVIRONMENT, MPIRUN, manual
from support.manual import NOTES, PAGES, ROOT

from aiocoll._cli.main import build_parser

DEADLINE = 90
OPTIONAL_MODULES = {"torch", "transformers"}
SCRIPT_OPTIONS = {"ranks", "mpirun", "keep-going", "pytest", "notebook", "fragment"}
RUN_OPTIONS = {"file", "module", "gpu", "fails", "warns", "needs"}
OPTIONS = {"python": RUN_OPTIONS | SCRIPT_OPTIONS, "sh": RUN_OPTIONS | {"skip"}}
BLOCKS = [block for page in PAGES for block in manual.blocks(page)]


def source_of(block):
    return f"{block.preamble}\n{block.text}" if block.preamble else block.text


def program_of(block):
    if "fragment" not in block.options:
        return source_of(block)
    body = textwrap.indent(source_of(block), "    ")
    return f"import asyncio, aiocoll, numpy as np\nasync def main(world):\n{body}aiocoll.run(main)"


def files_of(page, before=math.inf):
    saved = (b for b in manual.blocks(page) if "file" in b.options and b.line < before)
    return {block.options["file"]: program_of(block) for block in saved}


def imports_of(block):
    """With those of the page's files that it names."""
    source = source_of(block)
    named = [text for name, text in files_of(block.page).items() if name in source]
    imported = re.findall(r"^\s*(?:import|from) ([\w.]+)", "\n".join([source, *named]), re.M)
    return {part for name in imported for part in name.split(".")}


def uses_mpi(block):
    if block.language == "sh":
        return bool(re.search(r"mpirun|mpiexec|--compare|doctor", source_of(block)))
    return "mpirun" in block.options or "mpi4py" in imports_of(block)


def expected_output(block):
    later = [b for b in manual.blocks(block.page) if b.line > block.line]
    return later[0].text.splitlines() if later and "output" in later[0].options else []


def command_for(block, directory):
    if block.language == "sh":
        return ["bash", "-e", "-o", "pipefail", "-c", source_of(block)]
    if "notebook" in block.options:
        from nbformat import v4, write

        write(v4.new_notebook(cells=[v4.new_code_cell(source_of(block))]), directory / "it.ipynb")
        return ["jupyter-execute", "it.ipynb"]
    is_test = "pytest" in block.options
    name = block.options.get("file", "test_snippet.py" if is_test else "snippet.py")
    (directory / name).write_text(program_of(block))
    ranks = block.options.get("ranks", "2")
    if is_test:
        return [sys.executable, "-m", "pytest", "-q", name]
    if ranks == "0":
        return [sys.executable, name]
    if uses_mpi(block):
        return [MPIRUN, "-n", ranks, sys.executable, name]
    keep_going = ["--keep-going"] * ("keep-going" in block.options)
    return [sys.executable, "-m", "aiocoll", "run", "-n", ranks, *keep_going, name]


def run(command, directory, *, gpu):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = os.environ | MPI_ENVIRONMENT | {"PATH": path, "AIOCOLL_GRACE": "0.5"}
    if gpu:
        environment["PYTHONPATH"] = str(ROOT / "tests" / "simulator")
    # `timeout` signals the whole process group, so a shell's children end too.
    result = subprocess.run(
        ["timeout", "--kill-after=5", str(DEADLINE), *command],
        cwd=directory,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert result.returncode != 124, f"it hung:\n{result.stdout}"
    return result.returncode, result.stdout


def is_slow(block):
    starts_many = "pytest" in block.options or re.search("pytest|doctor|bench", source_of(block))
    return starts_many or imports_of(block) & OPTIONAL_MODULES


def runnable():
    for block in BLOCKS:
        if block.language in OPTIONS and not {"skip", "module"} & block.options.keys():
            marks = [pytest.mark.mpi, pytest.mark.mpich_will_do] * uses_mpi(block)
            if is_slow(block):
                marks.append(pytest.mark.thorough)
            yield pytest.param(block, id=str(block), marks=marks)


@pytest.mark.parametrize("block", list(runnable()))
def test_snippet(block, tmp_path):
    needs = imports_of(block) & OPTIONAL_MODULES | set(block.options.get("needs", "").split(","))
    needs |= {"nbclient", "ipykernel"} if "notebook" in block.options else set()
    if missing := [name for name in needs if name and find_spec(name) is None]:
        pytest.skip(f"needs {', '.join(missing)}")
    (tmp_path / "pytest.ini").write_text("[pytest]\nasyncio_default_fixture_loop_scope = function")
    if "examples" in block.text:  # Otherwise pytest, say, would look through it.
        (tmp_path / "examples").symlink_to(ROOT / "examples")
    for name, text in files_of(block.page, before=block.line).items():
        (tmp_path / name).write_text(text)

    gpu = "gpu" in block.options or "cupy" in imports_of(block)
    exit_code, output = run(command_for(block, tmp_path), tmp_path, gpu=gpu)
    print(output)
    if "fails" in block.options:
        assert exit_code != 0
        assert block.options["fails"] in output
    else:
        assert exit_code == 0
        assert "Traceback (most recent" not in output
        assert "warns" in block.options or not re.search(r"\wWarning: ", output)
    for line in expected_output(block):
        pieces = (re.escape(piece) for piece in "".join(line.split()).split("..."))
        assert re.search(".*".join(pieces), re.sub(r"[^\S\n]", "", output)), line


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_snippet_escapes(page):
    blocks = manual.blocks(page)
    for block in blocks:
        assert block.options.keys() <= OPTIONS.get(block.language, {"file", "output"}), block
        assert block.language not in ("py", "python3", "pycon", "bash", "shell", "console"), block
        if not block.language:
            command = r"^(\$ |\w+=\S+ )*(aiocoll|mpirun|srun|torchrun|pip|make|pytest|python) "
            assert not re.search(command, block.text, re.M), f"{block} belongs in a ```sh block"
        if "module" in block.options:
            stem = Path(block.options["file"]).stem
            assert any(stem in other.text for other in blocks if other is not block), block
        if "skip" in block.options:
            assert block.options["skip"], f"{block} gives no reason"
            subprocess.run(["bash", "-n", "-c", block.text], check=True)
            for arguments in re.findall(r"(?:^| )aiocoll ([^|&>\n\\]*)", block.text, re.M):
                build_parser().parse_args(shlex.split(arguments, comments=True))


@pytest.mark.parametrize("page", PAGES + NOTES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    def is_broken(link):
        name, _, anchor = link.partition("#")
        target = (page.parent / name).resolve() if name else page
        return not target.exists() or (anchor and anchor not in manual.anchors(target))

    assert not [link for link in manual.links(page) if "://" not in link and is_broken(link)]


def test_the_readme_lists_every_page():
    listed = {(ROOT / link).resolve() for link in manual.links(ROOT / "README.md")}
    assert [page.name for page in PAGES[1:] if page.resolve() not in listed] == ["index.md"]

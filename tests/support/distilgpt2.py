"""The real model of the GPT-2 example, for its tests."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

MODEL = "distilbert/distilgpt2"


def download():
    """The folder of its files, from the hub or its cache. Outside CI, a failure skips the test."""
    source = f"""
from huggingface_hub import hf_hub_download
for name in "tokenizer.json", "model.safetensors", "config.json":
    path = hf_hub_download({MODEL!r}, name)
print(path)
"""
    try:
        return Path(python(source, deadline=300).strip()).parent
    except (subprocess.SubprocessError, AssertionError) as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"cannot download {MODEL}: {error}")


def python(source, *arguments, given=None, deadline=120):
    """In a process of its own, which keeps these libraries' threads and warnings out of pytest."""
    command = [sys.executable, "-c", source, *map(str, arguments)]
    finished = subprocess.run(
        command, input=given, capture_output=True, text=True, timeout=deadline
    )
    assert finished.returncode == 0, finished.stderr
    return finished.stdout

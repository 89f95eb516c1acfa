"""`python -m aiocoll.torch script.py`: runs a script with the default group already on aiocoll.

It is for frameworks that would otherwise make a gloo group, but take one that exists.
"""

import argparse
import os
import runpy
import sys

import torch.distributed as dist

from aiocoll.torch._operations import NAME


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m aiocoll.torch",
        description=f'Call init_process_group("{NAME}"), and then run a script.',
    )
    parser.add_argument("script")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="the script's own")
    script = parser.parse_args(sys.argv[1:2]).script
    if not os.path.isfile(script):
        parser.error(f"there is no file {script!r}")
    del sys.argv[0]
    if not sys.flags.safe_path:  # As `python script.py` would have it.
        sys.path[0] = os.path.dirname(os.path.realpath(script))
    dist.init_process_group(NAME)
    runpy.run_path(script, run_name="__main__")


if __name__ == "__main__":
    main()

"""The script that a pool's ranks run: connect to the controlling pytest, and become a pytest too.

It must not import aiocoll, which pytest wants to be the first to import.
"""

import contextlib
import json
import os
import socket
import sys


def _watch(child: int, connection: socket.socket) -> None:
    """mpirun does not say how a rank ended, and ends the others at once. So it gets a stand-in."""
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    with contextlib.suppress(OSError):
        connection.sendall(f"\n{json.dumps({'kind': 'exit', 'code': code})}\n".encode())
        while connection.recv(4096):
            pass
    os._exit(0)


def main(address: str) -> int:
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(f"\0{address}")
    _, descriptors, _, _ = socket.recv_fds(connection, 1, 4)
    plan_file, stdout, stderr, stacks = descriptors
    with open(plan_file, "rb") as file:
        plan = json.loads(os.pread(plan_file, os.fstat(file.fileno()).st_size, 0))
    for descriptor, standard in ((stdout, 1), (stderr, 2)):
        os.dup2(descriptor, standard)
        os.close(descriptor)
    os.set_inheritable(stacks, False)
    if plan["mpirun"] and (child := os.fork()):
        _watch(child, connection)
    os.chdir(plan["directory"])
    sys.path[:] = plan["path"]

    import pytest

    given = {"socket": connection.detach(), "stacks": stacks, "basetemp": plan["basetemp"]}
    arguments = plan["arguments"]
    end = arguments.index("--") if "--" in arguments else len(arguments)
    # The controller reads the output itself, so that it has it even after a crash.
    arguments[end:end] = ["--capture=no", f"--aiocoll-pool={json.dumps(given)}"]
    sys.argv = ["pytest", *arguments]
    return pytest.main(arguments)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))

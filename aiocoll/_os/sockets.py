"""Abstract sockets have no permissions, so both ends must look at who is there."""

import os
import socket
import struct

_CREDENTIALS = struct.Struct("iII")


def is_same_user(connection: socket.socket) -> bool:
    packed = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    _pid, user, _group = _CREDENTIALS.unpack(packed)
    return bool(user == os.geteuid())

"""The peers of TCP connections, and the bytes they have carried, from the kernel's socket diagnostics."""

import socket
import struct
from collections.abc import Iterator
from typing import NamedTuple

_SOCK_DIAG, _BY_FAMILY, _DUMP_REQUEST, _INFO = 4, 20, 0x301, 2
_ESTABLISHED_OR_CONNECTING = 1 << 1 | 1 << 2
_HEADER, _MESSAGE_BYTES, _BYTE_COUNTS_AT = struct.Struct("IHHII"), 72, 120


class Connection(NamedTuple):
    peer: str
    bytes_moved: int


def connections() -> dict[str, Connection]:
    """By the name that /proc gives a socket's descriptor. Empty where the kernel will not tell."""
    try:
        return dict(each for family in (socket.AF_INET, socket.AF_INET6) for each in _dump(family))
    except (OSError, AttributeError):
        return {}


def _dump(family: int) -> Iterator[tuple[str, Connection]]:
    request = struct.pack("BBBBI48x", family, socket.IPPROTO_TCP, 1 << (_INFO - 1), 0, _ESTABLISHED_OR_CONNECTING)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _SOCK_DIAG) as kernel:
        kernel.settimeout(1)
        kernel.send(_HEADER.pack(_HEADER.size + len(request), _BY_FAMILY, _DUMP_REQUEST, 0, 0) + request)
        while data := kernel.recv(1 << 16):
            while data:
                length, kind, *_ = _HEADER.unpack_from(data)
                if kind != _BY_FAMILY:
                    return
                yield _parse(family, data[_HEADER.size : length])
                data = data[(length + 3) & ~3 :]


def _parse(family: int, message: bytes) -> tuple[str, Connection]:
    address = socket.inet_ntop(family, message[24 : 28 if family == socket.AF_INET else 40]).removeprefix("::ffff:")
    port = int.from_bytes(message[6:8], "big")
    (inode,) = struct.unpack_from("I", message, 68)
    moved, at = 0, _MESSAGE_BYTES
    while at + 4 <= len(message):
        length, kind = struct.unpack_from("HH", message, at)
        if kind == _INFO and length >= 4 + _BYTE_COUNTS_AT + 16:
            moved = sum(struct.unpack_from("QQ", message, at + 4 + _BYTE_COUNTS_AT))
        at += max((length + 3) & ~3, 4)
    return f"socket:[{inode}]", Connection(f"[{address}]:{port}" if ":" in address else f"{address}:{port}", moved)

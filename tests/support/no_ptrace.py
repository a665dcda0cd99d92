"""Runs a command under a seccomp filter that refuses what py-spy needs, as a container's default does."""

import ctypes
import os
import platform
import struct
import sys

REFUSED = {"x86_64": (101, 310), "aarch64": (117, 270)}[platform.machine()]  # ptrace, process_vm_readv
LOAD, IF_EQUAL, RETURN, ALLOW, EPERM = 0x20, 0x15, 0x06, 0x7FFF0000, 0x00050001
NO_NEW_PRIVILEGES, SECCOMP, FILTER = 38, 22, 2

if __name__ == "__main__":
    program = [(LOAD, 0, 0, 0), (IF_EQUAL, 2, 0, REFUSED[0]), (IF_EQUAL, 1, 0, REFUSED[1])]
    program += [(RETURN, 0, 0, ALLOW), (RETURN, 0, 0, EPERM)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in program))
    libc = ctypes.CDLL(None)
    assert libc.prctl(NO_NEW_PRIVILEGES, 1, 0, 0, 0) == 0
    assert libc.prctl(SECCOMP, FILTER, struct.pack("HP", len(program), ctypes.addressof(code)), 0, 0) == 0
    os.execvp(sys.argv[1], sys.argv[1:])

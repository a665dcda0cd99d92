"""Runs a command under a seccomp filter that refuses every way to read another process's memory."""

import ctypes
import os
import platform
import struct
import sys

PTRACE, PROCESS_VM_READV, LSEEK = {"x86_64": (101, 310, 8), "aarch64": (117, 270, 62)}[platform.machine()]
LOAD, IF_EQUAL, IF_ABOVE, RETURN, ALLOW, EPERM = 0x20, 0x15, 0x25, 0x06, 0x7FFF0000, 0x00050001
NO_NEW_PRIVILEGES, SECCOMP, FILTER = 38, 22, 2
CALL, OFFSETS_HIGH_HALF = 0, 28

if __name__ == "__main__":
    program = [(LOAD, 0, 0, CALL), (IF_EQUAL, 6, 0, PTRACE), (IF_EQUAL, 5, 0, PROCESS_VM_READV)]
    # py-spy falls back on /proc/PID/mem, which a filter knows only by a seek to something like an address.
    program += [(IF_EQUAL, 0, 3, LSEEK), (LOAD, 0, 0, OFFSETS_HIGH_HALF), (IF_ABOVE, 1, 0, 0xFFFF), (IF_ABOVE, 1, 0, 0)]
    program += [(RETURN, 0, 0, ALLOW), (RETURN, 0, 0, EPERM)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in program))
    libc = ctypes.CDLL(None)
    assert libc.prctl(NO_NEW_PRIVILEGES, 1, 0, 0, 0) == 0
    assert libc.prctl(SECCOMP, FILTER, struct.pack("HP", len(program), ctypes.addressof(code)), 0, 0) == 0
    os.execvp(sys.argv[1], sys.argv[1:])

"""Which system call a thread is blocked in, on what, and who holds the file lock that it wants."""

import os
import platform
import re
import time
from collections.abc import Mapping

from stallguard.model.stacks import FileLock, Wait, WaitKind
from stallguard.sensors import procfs
from stallguard.sensors.native_waits import is_interpreter, libraries_on_stack
from stallguard.sensors.sockets import Connection

_CALLS: dict[WaitKind, dict[str, tuple[int, ...]]] = {
    "read": {"x86_64": (0, 17, 19), "aarch64": (63, 65, 67)},
    "write": {"x86_64": (1, 18, 20), "aarch64": (64, 66, 68)},
    "open": {"x86_64": (257, 262, 332), "aarch64": (56, 79, 291)},  # with the path as second argument
    "socket": {"x86_64": (42, 44, 45, 46, 47), "aarch64": (203, 206, 207, 211, 212)},
    "poll": {"x86_64": (7, 271), "aarch64": (73,)},
    "file_lock": {"x86_64": (72, 73), "aarch64": (25, 32)},
    "futex": {"x86_64": (202,), "aarch64": (98,)},
    "sleep": {"x86_64": (35, 230), "aarch64": (101, 115)},
    "child": {"x86_64": (61, 247), "aarch64": (95, 260)},
}
_SELECT = {"x86_64": (23, 270), "aarch64": (72,)}.get(platform.machine(), ())
_ABSOLUTE_TIME = 1
_PRIVATE_FUTEX = 128  # no other process can end the wait
_KINDS = {number: kind for kind, machines in _CALLS.items() for number in machines.get(platform.machine(), ())}
# Where ptrace is refused, the name of the kernel function is still there.
_WAIT_CHANNELS: tuple[tuple[str, WaitKind], ...] = (
    ("pipe_write", "write"),
    ("pipe_read", "read"),
    ("wait_for_partner", "open"),
    ("fifo_open", "open"),
    ("lock_inode_wait", "file_lock"),
    ("futex", "futex"),
    ("nanosleep", "sleep"),
    ("do_wait", "child"),
    ("sk_wait", "socket"),
    ("inet_wait", "socket"),
    ("poll", "poll"),
)


def thread_wait(
    pid: int,
    thread: int,
    state: str,
    descriptors: Mapping[int, str],
    connections: Mapping[str, Connection],
    *,
    is_native: bool,
) -> Wait | None:
    """`is_native`: the thread has no Python stack."""
    if state not in "SD":
        return None
    number, *words = procfs.text(procfs.proc(pid, "task", thread, "syscall")).split() or [""]
    if not (number.isdigit() and words):
        channel = procfs.text(procfs.proc(pid, "task", thread, "wchan"))
        return next((Wait(kind) for name, kind in _WAIT_CHANNELS if name in channel), _on_disk(state))
    first, second = int(words[0], 16), int(words[1], 16)
    kind = ("poll" if first else "sleep") if int(number) in _SELECT else _KINDS.get(int(number))
    if kind == "sleep":
        return Wait(kind, seconds_left=_sleep_left(pid, int(number), [int(each, 16) for each in words]))
    if kind == "futex" and second & _PRIVATE_FUTEX and len(words) == 8:
        return _on_futex(pid, words, is_native=is_native)
    return _wait_on_target(pid, kind, (first, second), descriptors, connections) if kind else _on_disk(state)


def _on_futex(pid: int, words: list[str], *, is_native: bool) -> Wait:
    timeout, stack_pointer, instruction = (int(words[index], 16) for index in (3, 6, 7))
    libraries = libraries_on_stack(pid, stack_pointer, instruction)
    if is_native:
        return Wait("futex", endless=not timeout, libraries=libraries)
    return Wait("futex", endless=not timeout, in_interpreter=bool(libraries) and is_interpreter(libraries[0]))


def _on_disk(state: str) -> Wait | None:
    return Wait("disk") if state == "D" else None


def _wait_on_target(
    pid: int,
    kind: WaitKind,
    arguments: tuple[int, int],
    descriptors: Mapping[int, str],
    connections: Mapping[str, Connection],
) -> Wait:
    first, second = arguments
    if kind == "open":
        return Wait(kind, target=procfs.memory_at(pid, second, 512).partition(b"\0")[0].decode(errors="replace"))
    if kind == "poll" and second == 1 and (polled := procfs.memory_at(pid, first, 4)):
        descriptor = int.from_bytes(polled, "little")
        connection = connections.get(descriptors.get(descriptor, ""))
        return Wait("socket", descriptor, *connection) if connection else Wait(kind)
    if kind in ("read", "write", "socket", "file_lock"):
        target = descriptors.get(first, "")
        if connection := connections.get(target):
            return Wait("socket", first, *connection)
        if kind == "socket" and first in (1, 2):
            kind = "write"  # output to a log collector
        return Wait(kind, first, "" if kind == "socket" else target)
    return Wait(kind)


def _sleep_left(pid: int, call: int, arguments: list[int]) -> float | None:
    """At most. Python sleeps until a moment from 3.11, and before that in select, for a length of time."""
    on_clock = call == _CALLS["sleep"][platform.machine()][1]
    data = procfs.memory_at(pid, arguments[4 if call in _SELECT else 2 if on_clock else 0], 8)
    if len(data) < 8:
        return None
    seconds = int.from_bytes(data, "little") + 1.0
    if on_clock and arguments[1] & _ABSOLUTE_TIME:
        seconds -= time.time() if arguments[0] == time.CLOCK_REALTIME else time.monotonic()
    return round(max(seconds, 0.0), 1)


def awaited_locks(pid: int, descriptors: Mapping[int, str], polled: list[str]) -> list[FileLock]:
    """The locks that the kernel has the process waiting for, and the lock files that it polls."""
    holders: dict[int, int] = {}
    wanted: set[int] = set()
    for waits, owner, inode in re.findall(
        r"(->)? +\w+ +\w+ +\w+ +(-?\d+) \w+:\w+:(\d+)", procfs.text(procfs.proc("locks"))
    ):
        if not waits:
            holders.setdefault(int(inode), int(owner))
        elif int(owner) == pid:
            wanted.add(int(inode))
    inodes = {number: procfs.numbers(procfs.proc(pid, "fdinfo", number)).get("ino") for number in descriptors if wanted}
    locks = [
        FileLock(descriptors[n], holder_pid=holders.get(inode))
        for n, inode in inodes.items()
        if inode and inode in wanted
    ]
    for path in polled:
        try:
            found = os.stat(path)
        except OSError:
            locks.append(FileLock(path, exists=False))
        else:
            locks.append(FileLock(path, holder_pid=holders.get(found.st_ino), age_seconds=time.time() - found.st_mtime))
    return locks

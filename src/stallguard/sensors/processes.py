"""What the operating system knows about a process and its threads."""

import contextlib
import os
import shlex
import stat
import time
from collections import Counter
from collections.abc import Iterable, Mapping

import psutil
from msgspec.structs import replace

from stallguard.ipc.heartbeat import HEARTBEAT_NAME
from stallguard.model.stacks import FileLock, Process, ProcessState, Thread
from stallguard.model.text import shorten
from stallguard.sensors import procfs
from stallguard.sensors.sockets import Connection
from stallguard.sensors.waits import awaited_locks, thread_wait

WATCHDOG_MODULE = "stallguard.watchdog.main"
_STATES: dict[str, ProcessState] = {"stopped": "stopped", "tracing-stop": "traced", "zombie": "dead", "dead": "dead"}
_RUNTIMES = {"cuda": ("/libcuda.so", "/libamdhip64.so"), "xla": ("/jaxlib/", "/libtensorflow_")}
_TICKS = 100  # USER_HZ
_BULK_WRITE_BYTES = 16384  # nobody prints that much at a time, line after line


def command_of(pid: int) -> str:
    try:
        process = psutil.Process(pid)
        return shorten(shlex.join(process.cmdline()) or process.name(), 4000).encode(errors="replace").decode()
    except psutil.Error:
        return ""


def descendants(process: psutil.Process) -> list[psutil.Process]:
    """Without watchdogs, which are handed back to a process that adopts orphans."""
    with contextlib.suppress(psutil.Error):
        return [child for child in process.children(recursive=True) if not is_watchdog(child.pid)]
    return []


def is_watchdog(pid: int) -> bool:
    # The session comes first: reading a worker's command line can block while it hangs on a mapped file.
    with contextlib.suppress(OSError):
        return os.getsid(pid) == pid and WATCHDOG_MODULE in command_of(pid)
    return False


def state_of(process: psutil.Process) -> ProcessState:
    try:
        return _STATES.get(process.status(), "alive")
    except psutil.Error:
        return "dead"


def running_threads(pid: int) -> list[int]:
    return [each for each in procfs.listing(pid, "task") if procfs.stat(pid, "task", each)[:1] == ["R"]]


def wakeups_of(pid: int, thread: int) -> int:
    return procfs.numbers(procfs.proc(pid, "task", thread, "status")).get("voluntary_ctxt_switches", 0)


def queued_seconds_of(pid: int, thread: int) -> float:
    """How long it has waited for a core, or 0 on a kernel that keeps no count."""
    fields = procfs.text(procfs.proc(pid, "task", thread, "schedstat")).split()
    return round(int(fields[1]) / 1e9, 2) if fields else 0.0


def allowed_cores(processes: Iterable[psutil.Process]) -> int | None:
    with contextlib.suppress(OSError, AttributeError):
        return len({core for each in processes for core in os.sched_getaffinity(each.pid)}) or None
    return None


def runs_python(pid: int) -> bool:
    with contextlib.suppress(psutil.Error):
        return "python" in os.path.basename(psutil.Process(pid).exe()).lower()
    return False


def other_rank(process: psutil.Process, ours: psutil.Process) -> int | None:
    """The rank in a process's environment, if it is another rank of the job that `ours` belongs to."""
    with contextlib.suppress(psutil.Error, ValueError):
        theirs, own = process.environ(), ours.environ()
        for name in ("RANK", "LOCAL_RANK"):
            # Lightning's first rank sets its variables only once it runs.
            if (
                name in theirs
                and theirs[name] != own.get(name, "0")
                and own.get("MASTER_PORT") in (None, theirs.get("MASTER_PORT"))
            ):
                return int(theirs[name])
    return None


def runtimes(pid: int) -> tuple[str, ...]:
    """The libraries in a process that queue work for a device."""
    mapped = procfs.text(procfs.proc(pid, "maps"))
    return tuple(name for name, files in _RUNTIMES.items() if any(each in mapped for each in files))


def describe(process: psutil.Process, stacks: tuple[Thread, ...], connections: Mapping[str, Connection]) -> Process:
    """Join a process's Python stacks with the kernel's view of each thread."""
    pid = process.pid
    descriptors = procfs.descriptors(pid)
    threads, bytes_by_ended = _threads(pid, stacks, descriptors, connections)
    connected = [connections[target] for target in descriptors.values() if target in connections]
    parent, age = None, 0.0
    with contextlib.suppress(psutil.Error):
        parent, age = process.ppid(), time.time() - process.create_time()
    return Process(
        pid,
        parent,
        command_of(pid),
        state_of(process),
        threads,
        age_seconds=round(age, 1),
        guarded=any(HEARTBEAT_NAME in target for target in descriptors.values()),
        at_terminal=descriptors.get(0, "").startswith(("/dev/pts/", "/dev/tty")),
        peers=tuple(dict.fromkeys(each.peer for each in connected))[:20],
        bytes_on_network=sum(each.bytes_moved for each in connected),
        bytes_by_ended=bytes_by_ended,
        locks=_locks(pid, threads, descriptors),
        reading=_data_files(pid, parent, descriptors) if any(each.sample is not None for each in stacks) else (),
    )


def _threads(
    pid: int, stacks: tuple[Thread, ...], descriptors: dict[int, str], connections: Mapping[str, Connection]
) -> tuple[tuple[Thread, ...], int]:
    """Also the bytes that its threads and children that have ended wrote to files."""
    threads = _by_native_id(pid, stacks)
    console, ended = _console_bytes(pid), Counter(procfs.numbers(procfs.proc(pid, "io")))
    for number in procfs.listing(pid, "task"):
        if not (fields := procfs.stat(pid, "task", number)):
            continue
        thread = threads.get(number, Thread(number))
        io = procfs.numbers(procfs.proc(pid, "task", number, "io"))
        ended.subtract(io)
        if console is not None:
            written = io.get("wchar", 0) - console
        else:
            written = _to_files(io) + (_file_offsets(pid, descriptors) if thread.stack else 0)
        threads[number] = replace(
            thread,
            id=number,
            name=thread.name or procfs.text(procfs.proc(pid, "task", number, "comm")).strip(),
            main=number == pid,
            running=fields[procfs.STATE] == "R",
            wait=thread_wait(pid, number, fields[procfs.STATE], descriptors, connections, is_native=not thread.stack),
            cpu_seconds=(int(fields[procfs.USER_TICKS]) + int(fields[procfs.SYSTEM_TICKS])) / _TICKS,
            queued_seconds=queued_seconds_of(pid, number),
            wakeups=wakeups_of(pid, number),
            bytes_read=io.get("rchar", 0),
            bytes_written=written,
        )
    return tuple(threads.values()), max(_to_files(ended), 0)


def _by_native_id(pid: int, stacks: tuple[Thread, ...]) -> dict[int, Thread]:
    main = next((each for each in stacks if each.id == pid), None) or next((each for each in stacks if each.main), None)
    return {pid if thread is main else thread.id: replace(thread, main=False) for thread in stacks}


def _locks(pid: int, threads: tuple[Thread, ...], descriptors: dict[int, str]) -> tuple[FileLock, ...]:
    """The lock files that its threads wait for."""
    polled = [thread.lock_file for thread in threads if thread.lock_file]
    if not (polled or any(thread.wait and thread.wait.kind == "file_lock" for thread in threads)):
        return ()
    return tuple(map(_with_holder, awaited_locks(pid, descriptors, polled)))


def _data_files(pid: int, parent: int | None, descriptors: Mapping[int, str]) -> tuple[str, ...]:
    """Those that it opened itself, for reading only; the latest first."""
    inherited = set(procfs.descriptors(parent).values()) if parent else set()
    paths = [
        path
        for number, path in sorted(descriptors.items(), reverse=True)[:64]
        if path.startswith("/")
        and not path.startswith(("/dev/", "/proc/", "/sys/", "/memfd:"))
        and path not in inherited
        and procfs.numbers(procfs.proc(pid, "fdinfo", number)).get("flags", 1) % 10 == 0
    ]
    return tuple(paths[:2])


def _with_holder(lock: FileLock) -> FileLock:
    if not lock.holder_pid or lock.holder_pid < 0:
        return replace(lock, holder_pid=None)
    return replace(lock, holder_command=command_of(lock.holder_pid))


def _to_files(io: Mapping[str, int]) -> int:
    """Small writes count only as far as they reached a disk, since the rest may be console output."""
    written = io.get("wchar", 0)
    return written if written >= _BULK_WRITE_BYTES * io.get("syscw", 0) else min(written, io.get("write_bytes", 0))


def _console_bytes(pid: int) -> int | None:
    """How much the process has printed, if its output goes to files, whose sizes tell."""
    try:
        outputs = {
            (found.st_dev, found.st_ino): found for found in (os.stat(procfs.proc(pid, "fd", n)) for n in (1, 2))
        }
    except OSError:
        return None
    return (
        sum(each.st_size for each in outputs.values())
        if all(stat.S_ISREG(each.st_mode) for each in outputs.values())
        else None
    )


def _file_offsets(pid: int, descriptors: Mapping[int, str]) -> int:
    """A file in memory counts no write_bytes, but its offset moves."""
    in_memory = [
        number for number, target in descriptors.items() if number > 2 and target.startswith(("/tmp/", "/dev/shm/"))
    ]
    return sum(procfs.numbers(procfs.proc(pid, "fdinfo", number)).get("pos", 0) for number in in_memory[:16])

"""Python stacks of another process: with py-spy or, where ptrace is refused, with a signal."""

import os
import re
import shutil
import signal
import subprocess
import sys
import time
from itertools import takewhile

import msgspec

from stallguard.ipc.file_names import file_name
from stallguard.ipc.heartbeat import STACKS_NAME
from stallguard.ipc.spin_check import SPIN_SIGNAL
from stallguard.ipc.thread_signals import signal_thread
from stallguard.model.known_frames import WORKER_THREAD_NAME, is_users
from stallguard.model.stacks import Frame, Thread
from stallguard.sensors import procfs

_FAULTHANDLER_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.M)
_MOST_SIGNALLED_THREADS = 8
_MOST_NATIVE_FRAMES = 40


class SpyVariable(msgspec.Struct):
    name: str
    repr: str | None = None
    arg: bool = False


class SpyFrame(msgspec.Struct):
    name: str
    filename: str
    line: int
    module: str | None = None
    locals: list[SpyVariable] | None = None


class SpyThread(msgspec.Struct):
    """A thread in the output of `py-spy dump --json`."""

    frames: list[SpyFrame]
    pid: int = 0
    thread_id: int = 0
    os_thread_id: int | None = None
    thread_name: str | None = None
    active: bool | None = None
    owns_gil: bool = False

    def as_thread(self) -> Thread:
        stack = tuple(Frame(file_name(each.filename), each.line, each.name.rpartition(".")[2]) for each in self.frames)
        # Before Python 3.11, a py-spy that does not block knows neither a thread's native id nor its state.
        started = bool(stack) and stack[-1].function == "_bootstrap" and stack[-1].file.endswith("threading.py")
        main = self.os_thread_id == self.pid or self.thread_name == "MainThread"
        if self.os_thread_id is None:
            return Thread(
                self.thread_id,
                self.thread_name or "",
                stack,
                main or not started,
                running=self.owns_gil,
                sample=self._sample(),
            )
        return Thread(
            self.os_thread_id, self.thread_name or "", stack, main, running=self.active, sample=self._sample()
        )

    def _sample(self) -> int | None:
        loading = [each for each in self.frames if each.name.rpartition(".")[2] == "__getitem__"]
        frame = max(reversed(loading), key=lambda each: is_users(each.filename), default=None)
        given = [each.repr or "" for each in (frame and frame.locals) or () if each.arg]
        return int(given[1]) if len(given) == 2 and given[1].isdecimal() and len(given[1]) < 19 else None


def py_spy_path() -> str | None:
    """An environment need not be activated, so look beside the interpreter first."""
    return shutil.which("py-spy", path=os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", "")]))


def spy_on(pid: int) -> tuple[Thread, ...]:
    return tuple(each.as_thread() for each in spy_threads(pid))


def spy_threads(pid: int, *, variables: bool = False) -> list[SpyThread]:
    """Never blocking: that would fail on a stopped process, and hang on one that waits for a disk."""
    for attempt in range(3):  # a busy process changes under py-spy's eyes about one time in ten
        if (found := _dump(pid, 3, "--nonblocking", *["--locals"] * (variables and attempt < 2))) is not None:
            return found
    return []


def native_frames(pid: int) -> dict[int, tuple[str, ...]]:
    """By thread, those beneath its innermost Python frame. The process is paused meanwhile."""
    return {
        each.os_thread_id: tuple(
            f"{frame.name[:120]} ({os.path.basename(frame.module or frame.filename)})"
            for frame in takewhile(lambda frame: not frame.filename.endswith((".py", ">")), each.frames)
        )[:_MOST_NATIVE_FRAMES]
        for each in _dump(pid, 8, "--native") or ()
        if each.os_thread_id
    }


def _dump(pid: int, seconds: float, *options: str) -> list[SpyThread] | None:
    """None if another try may do better."""
    if (program := py_spy_path()) is None:
        return []
    try:
        done = subprocess.run(
            [program, "dump", *options, "--json", "--pid", str(pid)],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=seconds,
            check=False,
        )
        if done.returncode == 0:
            return msgspec.json.decode(done.stdout, type=list[SpyThread])
    except (OSError, subprocess.TimeoutExpired):
        return []
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None
    return [] if b"ermission" in done.stderr else None


def signal_threads(pid: int, threads: list[int]) -> tuple[Thread, ...]:
    """Have the probe's faulthandler print one thread at a time; a dump of all at once can crash a process."""
    target = next((number for number, name in procfs.descriptors(pid).items() if STACKS_NAME in name), None)
    if target is None or not _catches_signal(pid, signal.SIGURG):
        return ()
    found = []
    try:
        with open(procfs.proc(pid, "fd", target), "r+b", buffering=0) as dump:
            for thread in threads[:_MOST_SIGNALLED_THREADS]:
                dump.truncate(0)
                if signal_thread(pid, thread, signal.SIGURG):
                    frames = _FAULTHANDLER_FRAME.findall(_settled_text(dump.fileno()))
                    stack = tuple(Frame(_unescaped(file), int(line), name) for file, line, name in frames)
                    found.append(Thread(thread, stack=stack, signalled=True))
    except OSError:
        pass  # the process has gone
    return tuple(thread for thread in found if thread.stack)


def send_spin_check(pid: int, threads: list[SpyThread]) -> None:
    """Only at a DataLoader worker that holds the GIL and listens. The next capture finds the answer."""
    is_worker = procfs.text(procfs.proc(pid, "comm")).strip() == WORKER_THREAD_NAME
    spins = any(each.owns_gil for each in threads) and procfs.stat(pid, "task", pid)[:1] == ["R"]
    if SPIN_SIGNAL and is_worker and spins and _catches_signal(pid, SPIN_SIGNAL):
        signal_thread(pid, pid, SPIN_SIGNAL)


def _catches_signal(pid: int, number: int) -> bool:
    caught = re.search(r"^SigCgt:\s*(\w+)", procfs.text(procfs.proc(pid, "status")), re.M)
    return bool(caught and int(caught[1], 16) >> (number - 1) & 1)


def _settled_text(descriptor: int) -> str:
    text = b""
    for _ in range(25):
        time.sleep(0.02)
        before, text = text, os.pread(descriptor, 1 << 17, 0)
        if text == before and text.endswith(b"\n"):
            break
    return text.decode(errors="replace")


def _unescaped(file: str) -> str:
    """faulthandler writes ASCII alone."""
    return re.sub(r"\\(?:x(\w\w)|u(\w{4})|U(\w{8}))", lambda escape: chr(int("".join(escape.groups("")), 16)), file)

"""One look at a process and everything that it started."""

import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import psutil
from msgspec.structs import replace

from stallguard.model.stacks import Capture, Process, Stack, Thread
from stallguard.model.text import redact, shorten
from stallguard.sensors import processes, procfs
from stallguard.sensors.sockets import connections
from stallguard.sensors.source import mark_users, with_source, without_our_threads
from stallguard.sensors.stacks import signal_threads, spy_on

_MOST_PROCESSES = 200
_WANDB_LOG = "debug-internal.log"


@dataclass(frozen=True)
class Inspector:
    """All of its methods can block."""

    process: psutil.Process
    cwd: str = ""
    own_folders: tuple[str, ...] = ()
    secrets: tuple[str, ...] = ()

    def capture(self, own_stacks: tuple[Thread, ...] | None, training_thread: int | None = None) -> Capture:
        """`own_stacks` are those that the probe sent, or None if it did not answer."""
        family = [self.process, *processes.descendants(self.process)][:_MOST_PROCESSES]
        root = self.process.pid
        known = {root: own_stacks or self.stacks_of(self.process, training_thread)}
        with ThreadPoolExecutor(4) as pool:
            children = [each for each in family[1:] if processes.runs_python(each.pid)]
            spied = list(pool.map(spy_on, [each.pid for each in children]))
        # Forked processes share the file that a signal's dump goes to, so they take turns.
        known |= {each.pid: found or self._signalled(each, None) for each, found in zip(children, spied, strict=True)}
        connected = connections()
        seen = [self._readable(processes.describe(each, known.get(each.pid, ()), connected)) for each in family]
        if own_stacks is None and training_thread:
            seen[0] = replace(seen[0], holds_gil=any(each.running and each.stack for each in seen[0].threads))
        missing = [pid for pid, stacks in known.items() if not stacks]
        gaps = [f"No stack could be taken of process {missing[0]}; `stallguard doctor` tells why."] if missing else []
        log = next((path for each in seen if "wandb-core" in each.command for path in _wandb_logs(each.pid)), "")
        return Capture(
            tuple(seen),
            training_thread,
            shm_free_bytes=shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else None,
            tracker_log=log,
            tracker_log_lines=tuple(redact(line, self.secrets) for line in telling_lines(log)),
            gaps=tuple(gaps),
        )

    def stacks_of(self, process: psutil.Process, first_thread: int | None = None) -> tuple[Thread, ...]:
        return spy_on(process.pid) or self._signalled(process, first_thread)

    def readable_stack(self, stack: Stack) -> Stack:
        return with_source(mark_users(stack, self.own_folders), self.cwd, self.secrets)

    def _signalled(self, process: psutil.Process, first_thread: int | None) -> tuple[Thread, ...]:
        """A signal cuts short a C library's sleep, so it goes only to the threads that matter."""
        if processes.state_of(process) != "alive":
            return ()
        pid = process.pid
        running = processes.running_threads(pid) if first_thread else []
        return signal_threads(pid, list(dict.fromkeys([first_thread or pid, *running])))

    def _readable(self, process: Process) -> Process:
        def clean(text: str) -> str:
            return redact(text, self.secrets)

        threads = (
            replace(each, stack=self.readable_stack(each.stack), handling=clean(each.handling))
            for each in without_our_threads(process).threads
        )
        locks = (replace(lock, holder_command=clean(lock.holder_command)) for lock in process.locks)
        return replace(process, command=clean(process.command), threads=tuple(threads), locks=tuple(locks))


def telling_lines(log_path: str) -> list[str]:
    """The last warnings and errors in wandb's log, or else its last line."""
    try:
        with open(log_path, "rb") as log:
            log.seek(max(os.path.getsize(log_path) - 2**16, 0))
            lines = log.read().decode(errors="replace").splitlines()
    except OSError:
        return []
    trouble = [line for line in lines if re.search(r'"(ERROR|WARN)"|retrying', line)]
    return [shorten(re.sub(r'^\{"time":"[^"]*",|\}$', "", line), 240) for line in trouble[-2:] or lines[-1:]]


def _wandb_logs(pid: int) -> list[str]:
    return sorted((path for path in procfs.descriptors(pid).values() if path.endswith(_WANDB_LOG)), reverse=True)

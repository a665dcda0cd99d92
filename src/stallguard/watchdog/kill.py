"""Ends a process with everything that it has started."""

import contextlib
import os
import signal
from collections.abc import Collection

import psutil

from stallguard.ipc.thread_signals import signal_thread
from stallguard.sensors.processes import descendants


def interrupt(kernel: psutil.Process) -> None:
    """Its process group too, as Jupyter does: in `os.system` the kernel itself ignores the signal."""
    children = descendants(kernel)
    with contextlib.suppress(psutil.Error):
        _interrupt_main_thread(kernel)
    for child in children:
        with contextlib.suppress(psutil.Error, OSError):
            if os.getpgid(child.pid) == os.getpgid(kernel.pid):
                child.send_signal(signal.SIGINT)


def _interrupt_main_thread(process: psutil.Process) -> None:
    """If another thread takes the signal, Python notes it, but its main thread sleeps on."""
    # `is_running` checks the start time, so a reused pid is safe.
    if process.is_running() and not signal_thread(process.pid, process.pid, signal.SIGINT):
        process.send_signal(signal.SIGINT)


def stop_tree(root: psutil.Process, *, with_root: bool = True) -> list[psutil.Process]:
    """Stopped processes start no more children, and keep those they have where we can find them."""
    family = [root]
    for _ in range(5):
        for process in family if with_root else family[1:]:
            with contextlib.suppress(psutil.Error):
                process.suspend()
        if not (new := [child for child in descendants(root) if child not in family]):
            break
        family += new
    return family


def kill_tree(root: psutil.Process, *, spared: Collection[psutil.Process] = ()) -> list[psutil.Process]:
    """SIGKILL, since frozen Lightning ignores SIGTERM and healthy Lightning exits 0 on it.

    psutil checks each process's start time before it signals, so a reused pid is safe.
    """
    family = stop_tree(root, with_root=False)  # a shell would report a stop, and not the kill after it
    doomed = [each for each in family if each not in spared]
    for process in doomed:
        with contextlib.suppress(psutil.Error):
            process.kill()
    return doomed

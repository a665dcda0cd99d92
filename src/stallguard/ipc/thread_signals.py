"""A signal for one thread of another process. One that is sent to the process goes to whichever thread is first."""

import ctypes
import platform
import sys

_TGKILL = {"x86_64": 234, "aarch64": 131}.get(platform.machine()) if sys.platform == "linux" else None


def signal_thread(pid: int, thread: int, number: int) -> bool:
    """False if it was not sent: the thread has gone, or this system has no way to."""
    return _TGKILL is not None and ctypes.CDLL(None).syscall(_TGKILL, pid, thread, int(number)) == 0

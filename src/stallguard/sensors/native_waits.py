"""Which compiled code a blocked thread waits in. The process is not paused for this."""

import bisect
import os
import re
import struct
import time
from functools import lru_cache

from stallguard.model.known_frames import C_RUNTIME
from stallguard.sensors import procfs

_STACK_BYTES = 2048  # the calls nearest to the wait
_CODE = re.compile(r"^(\w+)-(\w+) ..x. \w+ \S+ \d+ +(/.*)$", re.MULTILINE)
_MAPS_SECONDS = 2
_INTERPRETER = re.compile(r"(lib)?python\d")


def libraries_on_stack(pid: int, stack_pointer: int, instruction: int) -> tuple[str, ...]:
    """Each that some word on the stack points into, the nearest first. Calls that have returned may have left such
    words too."""
    stack = procfs.memory_at(pid, stack_pointer, _STACK_BYTES)
    starts, ends, names = _code_in(pid, int(time.monotonic() / _MAPS_SECONDS))
    found = []
    for address in (instruction, *struct.unpack_from(f"{len(stack) // 8}Q", stack)):
        index = bisect.bisect_right(starts, address) - 1
        if index >= 0 and address < ends[index] and not C_RUNTIME.match(names[index]):
            found.append(names[index])
    return tuple(dict.fromkeys(found))[:4]


def is_interpreter(library: str) -> bool:
    return bool(_INTERPRETER.match(library))


@lru_cache(maxsize=8)
def _code_in(pid: int, _moment: int) -> tuple[list[int], list[int], list[str]]:
    """The ranges of memory that hold code, and their files. They are read once for all of a capture's threads."""
    rows = _CODE.findall(procfs.text(procfs.proc(pid, "maps")))
    names = [os.path.basename(path) for _, _, path in rows]
    return [int(start, 16) for start, _, _ in rows], [int(end, 16) for _, end, _ in rows], names

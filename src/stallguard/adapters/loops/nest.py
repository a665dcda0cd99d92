"""The loops around a model's update, found from the stack and the bytecode, and whether a thread is in them."""

import inspect
from functools import lru_cache
from itertools import groupby, pairwise
from types import CodeType, FrameType
from typing import NamedTuple

from stallguard.ipc.file_names import file_name
from stallguard.model.known_frames import has_no_training_loop, is_ours, package_of
from stallguard.model.stacks import Frame
from stallguard.probe import bytecode
from stallguard.probe.frames import outward, own_callers
from stallguard.probe.stall.memory import own_memory
from stallguard.probe.stall.values import variables_of

Place = tuple[CodeType, int]  # a function and a line


class Loop(NamedTuple):
    code: CodeType
    lines: range
    variables: list[str]  # those that a `for` sets


class Nest:
    """Loops, the innermost first. That one takes the steps, and the last is the fit. It keeps no frame alive."""

    def __init__(self, loops: list[Loop]) -> None:
        self.loops = loops
        self._codes = {loop.code for loop in loops}

    def place(self, innermost: FrameType) -> Place | None:
        """The line at which the thread stands in the innermost of these loops' functions."""
        frame = next((each for each in outward(innermost) if each.f_code in self._codes), None)
        return (frame.f_code, frame.f_lineno) if frame and frame.f_lineno else None

    def is_in_inner_loop(self, place: Place) -> bool:
        return place[0] is self.loops[0].code and place[1] in self.loops[0].lines

    def is_fetching(self, place: Place) -> bool:
        return place[0] is self.loops[0].code and place[1] == self.loops[0].lines.start

    def draws_a_batch(self, innermost: FrameType) -> bool:
        """The inner loop waits for an iterator, in its `for` line or in a call of `next`."""
        inner = self.loops[0]
        for callee, caller in pairwise(outward(innermost)):
            if caller.f_code is inner.code and caller.f_lineno in inner.lines:
                code = callee.f_code
                is_generator = bool(code.co_flags & inspect.CO_GENERATOR) and code.co_name != "<genexpr>"
                return is_generator or code.co_name == "__next__"
        return False

    def outer_turn(self, innermost: FrameType) -> dict[tuple[CodeType, str], int]:
        """The addresses in those of the outer loops' variables that can be read. They change as a new pass begins."""
        if not (counting := [loop for loop in self.loops[1:] if loop.variables]):
            return {}
        codes = {loop.code for loop in counting}
        # Before the open, which gives up the GIL: a generator that yields meanwhile has no callers any more.
        frames = [each for each in outward(innermost) if each.f_code in codes]
        with own_memory() as memory:
            found = {each.f_code: variables_of(each, memory) for each in frames}
        wanted = ((loop.code, name) for loop in counting for name in loop.variables)
        return {(code, name): address for code, name in wanted if (address := found.get(code, {}).get(name))}


def loops_around(update: FrameType, owners: int = 1) -> tuple[FrameType, Nest] | None:
    """The call that runs the outermost loop of a fit, and all that fit's loops.

    They have one owner, the user or a library, unless `owners` says more. A loop of another's further out, such as a
    sweep's, runs many fits.
    """
    looping = [each for each in own_callers(update) if _loops_of(each)]
    by_owner = [list(calls) for _, calls in groupby(looping, key=lambda each: _owner(each.f_code))]
    calls = [each for group in by_owner[:owners] for each in group]
    return (calls[-1], Nest([loop for each in calls for loop in _loops_of(each)])) if calls else None


def _owner(code: CodeType) -> str:
    """A library's name, or nothing for the user's own code."""
    return package_of(Frame(file_name(code.co_filename), 0, ""))


def _loops_of(frame: FrameType) -> list[Loop]:
    return _loops_at(frame.f_code, frame.f_code.co_filename, frame.f_lineno or 0, frame.f_lasti)


@lru_cache(maxsize=256)
def _loops_at(code: CodeType, file: str, line: int, offset: int) -> list[Loop]:
    """`file` is in the key, since code that is alike counts as equal wherever it lies."""
    if is_ours(file) or has_no_training_loop(_owner(code)):
        return []
    variables = dict(bytecode.for_loops_around(code, offset))
    return [Loop(code, lines, variables.get(lines.start, [])) for lines in bytecode.nested_loops(code, line)]

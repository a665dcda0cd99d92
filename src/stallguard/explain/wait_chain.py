"""Who waits for whom inside one rank: from the training thread to the thread at fault."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from stallguard.model.capture import Capture
from stallguard.model.known_frames import (
    AUTOGRAD_THREADS,
    HELPER_COMMANDS,
    NETWORK_ERROR,
    PATTERN_FRAME,
    POLLING_THREADS,
    WORKER_THREAD_NAME,
    Mark,
    below_user,
    is_standard_library,
    marks,
    own_part,
    package_of,
    user_frame,
)
from stallguard.model.stacks import Frame, Process, Stack, StackGroup, Thread
from stallguard.model.text import shorten

_PASSIVE = frozenset({Mark.QUEUE, Mark.EVENT, Mark.JOIN, Mark.FUTURE, Mark.SERVER})


@dataclass(frozen=True)
class Actor:
    """A thread, with the name that a verdict calls it by."""

    process: Process
    thread: Thread
    role: str = ""

    @cached_property
    def stack(self) -> Stack:
        return own_part(self.thread.stack)

    @cached_property
    def marks(self) -> frozenset[Mark]:
        return marks(self.stack)

    @cached_property
    def doing(self) -> frozenset[Mark]:
        """The marks of the calls beneath the user's innermost line: what it waits in, not where."""
        return marks(below_user(self.stack))

    @cached_property
    def line(self) -> Frame | None:
        return user_frame(self.stack)

    @property
    def own_code(self) -> str:
        """The user's line, if the thread stands on that very line and not in a library's Python."""
        return self.stack[0].code if self.stack and self.stack[0].user else ""

    @property
    def in_users_code(self) -> bool:
        """It runs the user's line, or the standard library on that line's behalf."""
        return self.line is not None and all(map(is_standard_library, below_user(self.stack)))

    @property
    def waits_in(self) -> str:
        """The kind of system call, or "" if it is in none or the source cannot tell."""
        return self.thread.wait.kind if self.thread.wait else ""

    @property
    def target(self) -> str:
        return self.thread.wait.target if self.thread.wait else ""

    @property
    def waits_for_child_to_end(self) -> bool:
        """As the kernel or the stack shows it."""
        return self.waits_in == "child" or Mark.CHILD in self.doing

    @property
    def waits_for_file_lock(self) -> bool:
        """As the kernel or a library's frame shows it. A loop of the user's own is a poll like any other."""
        return self.waits_in == "file_lock" or Mark.FILE_LOCK in self.doing

    @property
    def waits_on_socket(self) -> bool:
        """As the kernel or a library's frame shows it."""
        return self.waits_in == "socket" or Mark.NETWORK in self.doing

    @property
    def waits_for_network(self) -> bool:
        """On a socket, or between two tries of one."""
        return self.waits_on_socket or bool(NETWORK_ERROR.match(self.thread.handling))

    @property
    def in_pattern_match(self) -> bool:
        """Its native or Python frames are those of the regular expression engine."""
        return any(map(PATTERN_FRAME.match, self.thread.native)) or [*map(package_of, self.stack[:1])] == ["re"]

    @property
    def moves(self) -> bool:
        """Successive looks found it in different states, so it does not stand in one call."""
        return self.thread.facts is not None and self.thread.facts.moved

    @property
    def was_forked(self) -> bool:
        """Its stack still holds the frames of the parent that forked it."""
        if Mark.PROCESS_ROOT not in self.marks:  # a pasted stack may lack some frames
            return Mark.FORK in self.marks - self.doing
        outer = self.thread.stack[len(self.stack) :]
        return bool(outer) and Mark.SPAWNED not in marks(outer)

    @property
    def key(self) -> tuple[int, int]:
        return self.process.pid, self.thread.id


def main_actor(process: Process, role: str = "") -> Actor:
    thread = next((each for each in process.threads if each.main), None)
    return Actor(process, thread or (process.threads[0] if process.threads else Thread()), role)


def training_actor(capture: Capture) -> Actor:
    """The thread that the probe named or, in a dump, the one that matters most."""
    process = capture.processes[0]
    threads = [Actor(process, thread) for thread in process.threads]
    if named := [actor for actor in threads if actor.thread.id == capture.training_thread]:
        return named[0]

    def weight(actor: Actor) -> tuple[bool, ...]:
        works = bool(actor.marks & {Mark.COLLECTIVE, Mark.RENDEZVOUS, Mark.WAITS_FOR_WORKER, Mark.BACKWARD})
        return Mark.TRAINING in actor.marks, Mark.EXIT in actor.marks, works, bool(actor.line), actor.thread.main

    return max(threads, key=weight, default=Actor(process, Thread()))


def follow(capture: Capture) -> list[Actor]:
    """The training thread, then whatever each one waits for."""
    chain = [training_actor(capture)]
    while (step := _awaited(chain[-1], capture)) and all(step.key != actor.key for actor in chain):
        chain.append(step)
    return chain


def native_threads(process: Process) -> list[Thread]:
    """Those with no Python stack, but for the ones that poll whether or not there is work."""
    return [each for each in process.threads if not (each.stack or each.name.startswith(POLLING_THREADS))]


def children(capture: Capture, parent: Process) -> list[Process]:
    return [process for process in capture.processes if process.parent == parent.pid and process is not parent]


def is_helper_process(process: Process) -> bool:
    return any(name in process.command for name in HELPER_COMMANDS)


def is_worker(process: Process) -> bool:
    main = main_actor(process)
    return Mark.WORKER in main.marks or main.thread.name == WORKER_THREAD_NAME


def workers(capture: Capture) -> list[Actor]:
    return [
        main_actor(each, f"a DataLoader worker{pid_of(each)}")
        for each in capture.processes
        if is_worker(each) and each.related
    ]


def other_threads(actor: Actor) -> Iterator[Actor]:
    for thread in actor.process.threads:
        if thread is not actor.thread and thread.stack:
            yield Actor(actor.process, thread, thread_name(thread))


def thread_name(thread: Thread) -> str:
    return f'thread "{shorten(thread.name, 60)}"' if thread.name else f"thread {thread.id}"


def pid_of(process: Process) -> str:
    return f" (pid {process.pid})" if process.pid > 0 else ""


def is_idle(actor: Actor) -> bool:
    """A helper that waits for work, as it does in any healthy run."""
    return bool(actor.stack) and not actor.line and not actor.thread.running and not _is_fetching(actor)


def _is_fetching(actor: Actor) -> bool:
    return bool(actor.marks & {Mark.WORKER, Mark.PIN_MEMORY, Mark.FEEDER}) and Mark.QUEUE not in actor.doing


def _awaited(actor: Actor, capture: Capture) -> Actor | None:
    if actor.process.state != "alive" or Mark.TRACKER in actor.marks:
        return None
    others = list(other_threads(actor))
    if named := _autograd_thread(actor, others) or _joined_thread(actor, others):
        return named
    if Mark.WAITS_FOR_WORKER in actor.doing:
        return _stuck_worker(capture, others)
    if feeder := _feeder(actor, others):
        return feeder
    if actor.doing & {Mark.FUTURE, Mark.PROCESS_POOL, Mark.CHILD, Mark.LAUNCHER}:
        return _pool_thread(actor, others) or _working_child(actor, capture)
    if Mark.JOIN in actor.doing and Mark.EXIT not in actor.marks:
        return _only_thread_of_the_user(others)
    if Mark.QUEUE in actor.doing:
        return _other_end_of_queue(actor, others, capture)
    if Mark.MANAGER in actor.doing:  # a pool may send its results through one, as Dataset.map does
        return _first(_child_actors(actor, capture), lambda each: bool(each.line) and Mark.POOL_PROCESS in each.marks)
    return None


def _autograd_thread(actor: Actor, others: list[Actor]) -> Actor | None:
    if Mark.BACKWARD not in actor.doing or actor.thread.running:
        return None
    hook = _first(others, _runs_backward)
    return hook and replace(hook, role="autograd's thread")


def _joined_thread(actor: Actor, others: list[Actor]) -> Actor | None:
    if Mark.EXIT in actor.marks:
        return None
    return next((other for other in others if other.thread.id == actor.thread.joins), None)


def _feeder(actor: Actor, others: list[Actor]) -> Actor | None:
    if not (Mark.WAITS_FOR_FEEDER in actor.doing or (Mark.DATA in actor.doing and actor.doing & _PASSIVE)):
        return None
    feeder = _first(others, lambda other: Mark.FEEDER in other.marks)
    return feeder and replace(feeder, role="its input pipeline")


def _pool_thread(actor: Actor, others: list[Actor]) -> Actor | None:
    def runs_a_task(other: Actor) -> bool:
        named = other.thread.name.startswith("ThreadPoolExecutor")  # people cut the outer frames from a dump
        return other.line is not None and (named or bool(other.marks & {Mark.POOL_THREAD, Mark.POOL_PROCESS}))

    return None if Mark.CHILD in actor.doing else _first(others, runs_a_task)


def _working_threads(threads: list[Actor]) -> list[Actor]:
    return [each for each in threads if each.line and not each.doing & _PASSIVE]


def _only_thread_of_the_user(others: list[Actor]) -> Actor | None:
    candidates = _working_threads(others) or [other for other in others if other.line]
    return candidates[0] if len(candidates) == 1 else None


def _other_end_of_queue(actor: Actor, others: list[Actor], capture: Capture) -> Actor | None:
    """A thread is the other end of the queue only if its own code says so."""
    wanted = other_end(actor)
    ends = _working_threads(others) + _child_actors(actor, capture)
    return _first(ends, lambda end: any(wanted.intersection(frame.calls) for frame in end.stack))


def _child_actors(actor: Actor, capture: Capture) -> list[Actor]:
    return [main_actor(each, f"a child process{pid_of(each)}") for each in children(capture, actor.process)]


def other_end(actor: Actor) -> set[str]:
    """The calls by which another thread ends this one's wait on a queue."""
    taking = all(frame.function == "get" for frame in below_user(actor.stack) if Mark.QUEUE in marks((frame,)))
    return {"put", "put_nowait"} if taking else {"get", "task_done"}


def _runs_backward(actor: Actor) -> bool:
    """On CUDA, backward and its hooks run on threads of torch's own, which Python did not start."""
    root = actor.stack[-1]
    foreign = not (actor.thread.main or root.function in ("_bootstrap", "<module>") or actor.thread.name)
    return actor.thread.name.startswith(AUTOGRAD_THREADS) or foreign or actor.thread.name.startswith("Dummy-")


def _stuck_worker(capture: Capture, threads: list[Actor]) -> Actor | None:
    """The parent of a stuck DataLoader always looks the same. Only a worker's stack tells why."""
    pool = workers(capture)
    pinning = [replace(each, role="the pin-memory thread") for each in threads if Mark.PIN_MEMORY in each.marks]
    senders = [replace(each, role=worker.role) for worker in pool for each in other_threads(worker)]
    return (
        _first(pool, lambda worker: worker.process.state != "alive")
        or _first(pool + pinning, lambda each: bool(each.line) or _is_fetching(each))
        or _first(pool, lambda worker: not worker.stack and worker.waits_in not in ("", "poll"))
        or _first(senders, lambda each: bool(each.line))
    )


def _working_child(actor: Actor, capture: Capture) -> Actor | None:
    """A multiprocessing child that runs the user's code. Other programs are named, but not entered."""
    spawned = _child_actors(actor, capture)
    return _first(
        sorted(spawned, key=lambda child: bool(child.doing & {Mark.COLLECTIVE, Mark.MAY_WAIT_FOR_PEERS})),
        lambda child: (
            bool(child.line)
            and Mark.WORKER not in child.marks
            and not child.process.guarded
            and (Mark.PROCESS_ROOT in child.marks or capture.training_thread is None)
        ),
    )


def _first(actors: Iterable[Actor], wanted: Callable[[Actor], bool]) -> Actor | None:
    """The first that is wanted, preferring one that stands in the user's code."""
    return min(filter(wanted, actors), key=lambda actor: actor.line is None, default=None)


def group_stacks(captures: Iterable[tuple[str, Capture]]) -> tuple[StackGroup, ...]:
    """Threads with identical stacks, across all the named captures; those that matter come first."""
    owners: dict[Stack, list[str]] = {}
    order: dict[Stack, int] = {}
    for name, capture in captures:
        if not capture.processes:
            continue
        chain = [actor.key for actor in follow(capture)]
        for index, process in enumerate(capture.processes):
            kind = "" if index == 0 else " DataLoader worker" if is_worker(process) else " child process"
            for thread in process.threads:
                actor = Actor(process, thread)
                if not thread.stack and actor.key not in chain:
                    continue
                owners.setdefault(thread.stack, []).append(f"{name}{kind}{pid_of(process)} {thread_name(thread)}")
                place = 0 if actor.key == chain[-1] else 1 if actor.key in chain else 3 if is_idle(actor) else 2
                order[thread.stack] = min(place, order.get(thread.stack, place))
    ranked = sorted(owners, key=order.__getitem__)
    return tuple(StackGroup(tuple(owners[stack]), stack, idle=order[stack] == 3) for stack in ranked)

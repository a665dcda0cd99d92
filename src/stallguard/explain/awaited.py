"""All the threads and processes whose work can end the training thread's wait. Nobody else's activity is evidence."""

from collections.abc import Iterator

from stallguard.explain.rank_evidence import RankEvidence
from stallguard.explain.wait_chain import (
    Actor,
    children,
    is_helper_process,
    is_worker,
    main_actor,
    other_threads,
    workers,
)
from stallguard.model.known_frames import PYTHON_WAITS, Mark, below_user, is_standard_library, package_of
from stallguard.model.stacks import Process

_AWAITS_CHILD = frozenset({Mark.CHILD, Mark.PROCESS_POOL, Mark.MANAGER, Mark.LAUNCHER})
_NAMED_WAITS = frozenset({Mark.QUEUE, Mark.WAITS_FOR_WORKER, Mark.DATA})


def awaited(rank: RankEvidence, *, polling: bool) -> list[Actor]:
    """The training thread first."""
    found = {rank.wait_chain[0].key: rank.wait_chain[0]}
    pairs = zip(rank.wait_chain, rank.wait_chain[1:], strict=False)
    # The chain finds a queue's other end by the names that it calls, which may explain a verdict but not decide one.
    successors = {each.key: [later] for each, later in pairs if each.doing & _NAMED_WAITS != {Mark.QUEUE}}
    pending = list(found.values())
    while pending:
        actor = pending.pop()
        polls = actor.waits_in == "sleep" or (polling and actor is rank.culprit)
        for other in (*successors.get(actor.key, ()), *_threads(actor, polls), *_processes(actor, rank, polls)):
            if other.key not in found and other.process.state == "alive":
                found[other.key] = other
                pending.append(other)
    return list(found.values())


def bystanders(rank: RankEvidence) -> list[Actor]:
    """Those that a loop which polls a flag or a file may be waiting for."""
    first = rank.wait_chain[0]
    threads = [each for each in other_threads(first) if each.line and Mark.TRACKER not in each.marks]
    return threads + [main_actor(each) for each in _programs(first, rank)]


def sharing_its_queue(actor: Actor) -> list[Actor]:
    """The threads that may be at the other end of the queue that it waits on."""
    others = other_threads(actor) if Mark.QUEUE in actor.doing else ()
    return [each for each in others if each.line and _shares_what_it_waits_for(actor, each)]


def holds_lock_of(process: Process, actor: Actor) -> bool:
    """It holds a lock file that a thread of another process waits for, or polls."""
    wants_lock = actor.waits_for_file_lock or bool(actor.thread.lock_file)
    holders = (each.holder_pid for each in actor.process.locks)
    return wants_lock and process is not actor.process and process.pid in holders


def _threads(actor: Actor, polls: bool) -> Iterator[Actor]:
    if not actor.stack:  # another program, any of whose threads may do its work
        yield from (Actor(actor.process, each) for each in actor.process.threads if not each.stack)
        return
    waits = polls or actor.waits_in == "futex" or bool(actor.doing & PYTHON_WAITS)
    for other in other_threads(actor):
        if (waits and _shares_what_it_waits_for(actor, other)) or _works_for(actor, other, polls):
            yield other


def _shares_what_it_waits_for(actor: Actor, other: Actor) -> bool:
    """Where that cannot be read, any thread of the user's may."""
    ours, theirs = actor.thread.facts, other.thread.facts
    if ours is None or theirs is None or not ours.holds or ours.partial:
        return other.line is not None and Mark.WAITS_FOR_WORKER not in actor.doing
    return not set(ours.waits_for).isdisjoint(theirs.holds)


def _works_for(actor: Actor, other: Actor, polls: bool) -> bool:
    """By the kind of wait, and by what started the other thread."""
    doing = actor.doing
    awaits_task = doing & {Mark.FUTURE, Mark.EVENT_LOOP, Mark.PROCESS_POOL} or (polls and _holds_task(actor))
    if awaits_task and other.marks & {Mark.POOL_THREAD, Mark.EVENT_LOOP, Mark.POOL_PROCESS}:
        return True
    library = next((package_of(frame) for frame in below_user(actor.stack) if not is_standard_library(frame)), "")
    if doing & PYTHON_WAITS and library and library in map(package_of, other.stack[-4:]):
        return True
    joins_any = Mark.EXIT in actor.marks or (Mark.JOIN in doing and actor.thread.joins is None)
    return joins_any and not other.thread.daemon and not other.thread.main


def _holds_task(actor: Actor) -> bool:
    facts = actor.thread.facts
    return facts is None or facts.partial or facts.holds_task


def _processes(actor: Actor, rank: RankEvidence, polls: bool) -> Iterator[Actor]:
    if Mark.WAITS_FOR_WORKER in actor.doing:
        yield from workers(rank.capture)
        yield from filter(_is_being_spawned, map(main_actor, _programs(actor, rank)))
        return
    yield from (main_actor(each) for each in rank.capture.processes[1:] if _serves(each, actor))
    programs = map(main_actor, _programs(actor, rank))
    if _waits_for_child(actor) or (polls and _holds_task(actor)):
        yield from programs
    elif Mark.FUTURE in actor.doing:
        yield from (each for each in programs if Mark.POOL_PROCESS in each.marks or not each.stack)


def _is_being_spawned(child: Actor) -> bool:
    """A spawned worker first imports the script, and only then can be known for a worker."""
    return Mark.PROCESS_ROOT not in child.marks and Mark.SPAWNED in child.marks


def _serves(process: Process, actor: Actor) -> bool:
    """It is a rank that has yet to come, the tracker's service, or the holder of a lock file."""
    doing = actor.doing
    if holds_lock_of(process, actor):
        return True
    late_rank = Mark.RENDEZVOUS in doing and process.rank is not None and not process.guarded
    return late_rank or (Mark.TRACKER in doing and "wandb-core" in process.command)


def _waits_for_child(actor: Actor) -> bool:
    on_pipe = actor.target.startswith("pipe:") or any(
        "multiprocessing/" in each.file for each in below_user(actor.stack)[:4]
    )
    return not actor.stack or on_pipe or actor.waits_in == "child" or bool(actor.doing & _AWAITS_CHILD)


def _programs(actor: Actor, rank: RankEvidence) -> list[Process]:
    spawned = children(rank.capture, actor.process)
    # A fork server only starts the processes that do the work.
    spawned += [each for server in spawned if "forkserver" in server.command for each in children(rank.capture, server)]
    return [
        each
        for each in spawned
        if not (
            is_helper_process(each)
            or is_worker(each)
            or (each.guarded and each.rank is not None and rank.world_size > 1)
        )
    ]

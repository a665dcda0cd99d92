"""Whether a thread moves data on. To read or write the same bytes again is no progress."""

from stallguard.explain.rank_evidence import RankEvidence
from stallguard.explain.wait_chain import Actor, native_threads
from stallguard.model.known_frames import PYTHON_WAITS, Mark
from stallguard.model.stacks import Process, Thread

Positions = dict[int, int]  # by file: the furthest that this stall has shown

_BYTES_PER_SECOND = 4096  # above the chatter of logs and keep-alives
_TRICKLE_BYTES_PER_SECOND = 64
_CHATTER_DISCOUNT = 256  # stores, Horovod and trackers keep their connections busy while nothing gets done
_MOST_FILES = 500


def positions_of(rank: RankEvidence, known: Positions) -> Positions:
    positions = dict(known)
    for file in (each for process in rank.capture.processes for each in process.files):
        positions[file.key] = max(file.position, positions.pop(file.key, 0))
    return dict(list(positions.items())[-_MOST_FILES:])


def moves_data(rank: RankEvidence, actor: Actor, known: Positions, *, new_values: bool) -> bool:
    if rank.seconds_apart <= 0 or (Mark.RENDEZVOUS in actor.doing and actor is rank.culprit):
        return False  # at the rendezvous it polls the store
    if Mark.RETRY in actor.doing:
        return False  # each try sends the same bytes
    enough = _BYTES_PER_SECOND * rank.seconds_apart
    on_network = _on_connection(rank, actor) + _handed_on(rank, actor) >= enough
    return on_network or _file_moves_on(rank, actor, known, enough, new_values)


def trickles(rank: RankEvidence, actor: Actor) -> bool:
    """An answer that is slow, and more than a keep-alive."""
    return _on_connection(rank, actor) >= _TRICKLE_BYTES_PER_SECOND * rank.seconds_apart > 0


def _file_moves_on(rank: RankEvidence, actor: Actor, known: Positions, enough: float, new_values: bool) -> bool:
    read, written = _through_files(rank, actor.process, actor.thread)
    if actor.waits_for_child_to_end:  # each piece of work may be a short-lived program
        written += max(0, actor.process.bytes_by_ended - _earlier(rank, actor.process).bytes_by_ended)
    gains = [(each, each.position - known.get(each.key, each.position)) for each in actor.process.files]
    if read + written >= enough and any(gain >= enough for _, gain in gains):
        return True
    uses_up = read > 0 and any(gain >= _BYTES_PER_SECOND and not each.writable for each, gain in gains)
    return new_values and (uses_up or written >= enough)


def moves_unseen(rank: RankEvidence, actor: Actor) -> bool:
    """Bytes pass with no rest, though no one file is seen to move on, as when many small ones are copied."""
    moved = sum(_through_files(rank, actor.process, actor.thread))
    return actor.waits_in != "sleep" and moved >= _BYTES_PER_SECOND * rank.seconds_apart > 0


def _through_files(rank: RankEvidence, process: Process, thread: Thread) -> tuple[int, int]:
    old = rank.earlier_threads.get((process.pid, thread.id), thread)
    return max(0, thread.bytes_read - old.bytes_read), max(0, thread.bytes_written - old.bytes_written)


def _earlier(rank: RankEvidence, process: Process) -> Process:
    return next((each for each in (rank.earlier.processes if rank.earlier else ()) if each.pid == process.pid), process)


def _on_connection(rank: RankEvidence, actor: Actor) -> int:
    old, new = rank.earlier_threads.get(actor.key, Thread()).wait, actor.thread.wait
    return max(0, new.bytes_moved - old.bytes_moved) if old and new and old.target == new.target else 0


def _handed_on(rank: RankEvidence, actor: Actor) -> int:
    """Native code hands its work to threads that show no stack, and an event loop waits on many sockets at once."""
    process = actor.process
    on_network = max(0, process.bytes_on_network - _earlier(rank, process).bytes_on_network)
    if "wandb-core" in process.command:  # it reads /proc and talks to its server all the time
        return on_network // _CHATTER_DISCOUNT
    if not actor.stack:
        return sum(_through_files(rank, process, actor.thread)) + on_network
    in_python = actor.doing & (PYTHON_WAITS | {Mark.THREAD_LOCK, Mark.WAITS_FOR_WORKER})
    native = actor.waits_in in ("futex", "poll") and not (in_python or _on_pythons_lock(actor))
    unknown_socket = bool(actor.doing & {Mark.NETWORK, Mark.EVENT_LOOP}) and actor.waits_in != "socket"
    by_helpers = _by_native_threads(rank, process) if native else 0
    if not (native or unknown_socket):
        return 0
    if rank.world_size > 1:
        return (by_helpers + on_network) // _CHATTER_DISCOUNT
    return by_helpers + (on_network if unknown_socket else on_network // _CHATTER_DISCOUNT)


def _on_pythons_lock(actor: Actor) -> bool:
    """A word that an old call has left on the native stack can mislead, so no look may have found it in a library."""
    wait, facts = actor.thread.wait, actor.thread.facts
    return bool(wait and wait.in_interpreter and facts and not facts.looks_in_library)


def _by_native_threads(rank: RankEvidence, process: Process) -> int:
    return sum(sum(_through_files(rank, process, each)) for each in native_threads(process))

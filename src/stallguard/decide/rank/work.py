"""Whether a rank that makes no step advances, only changes, or is stuck. Only measured facts have a say."""

from collections.abc import Iterable
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from stallguard.decide.rank.changes import DAY_SECONDS, Changes, Count, History, compare, follow_counts, seconds_left
from stallguard.decide.rank.transfers import Positions, moves_data, moves_unseen, positions_of, trickles
from stallguard.explain.awaited import awaited, bystanders, holds_lock_of, sharing_its_queue
from stallguard.explain.rank_evidence import RankEvidence, place_of
from stallguard.explain.stuck.waits import device_computes, native_helpers
from stallguard.explain.wait_chain import Actor, is_helper_process, other_threads
from stallguard.model.facts import ThreadFacts
from stallguard.model.incident import Cause, Finding, WaitsOn
from stallguard.model.known_frames import COMPILER_COMMANDS, Mark
from stallguard.model.status import RankState

HOUR_SECONDS = 3600.0
NO_ANSWER = "its sensors give no answer"
_GIL_WAKEUPS_PER_SECOND = 50  # a thread that waits for the GIL asks for it every 5 ms
_IDLE_CORE_SHARE = 0.01  # one tick of the kernel's clock, which a signal may cost
_MOST_SPIN_CHECKS = 2  # a worker answers between two captures; native code that reads files wakes far more often
_MOST_NAMES = 1000
_SLEEP_ERROR_SECONDS = 1.0


class StallHistory(Struct, frozen=True, omit_defaults=True):
    """What this stall has shown so far."""

    threads: dict[str, History] = {}  # by "pid/thread"
    bars: dict[int, Count] = {}
    positions: Positions = {}
    names: tuple[str, ...] = ()  # of the modules found importing, and the programs found running
    marks_done: int = 0  # on the device's stream


class Work(NamedTuple):
    state: RankState
    reason: str = ""  # for a rank that is stuck: what repeats
    polling: bool = False
    ends_by_itself: bool = False  # as one sleep or a counted retry of under an hour does, or an answer that trickles in


class _Moment(NamedTuple):
    """One capture, beside all that came before it."""

    rank: RankEvidence
    finding: Finding
    at: float
    before: StallHistory
    after: StallHistory
    changes: dict[str, Changes]
    bar_ends: bool

    def of(self, actor: Actor) -> Changes:
        return self.changes.get(_name(actor), Changes())

    def history(self, actor: Actor) -> History:
        return self.after.threads.get(_name(actor), History())

    def fails(self, actor: Actor) -> bool:
        return Mark.RETRY in actor.doing or bool(self.of(actor).failures)


def judge_work(before: StallHistory, rank: RankEvidence, finding: Finding, at: float) -> tuple[StallHistory, Work]:
    if rank.capture.stack_only:
        return before, Work("undecided", NO_ANSWER)
    moment = _take_in(before, rank, finding, at)
    if reason := _debugger(rank):
        return moment.after, Work("paused", reason)
    polling = _polls(moment)
    if finding.proven:
        return moment.after, Work("stuck", "", polling)
    state, reason = _state(moment, polling)
    if state != "stuck":
        return moment.after, Work(state, reason, polling)
    ends = any(_ends_by_itself(moment, each) for each in (rank.culprit, *sharing_its_queue(rank.wait_chain[0])))
    return moment.after, Work(state, _what_repeats(moment), polling, ends)


def _state(moment: _Moment, polling: bool) -> tuple[RankState, str]:
    rank, finding = moment.rank, moment.finding
    actors = _awaited(moment, polling)
    keeps_results = any(moment.of(each).new_size for each in actors)  # as work under a rate limit does
    actors = [each for each in actors if not _only_retries(moment, each)]
    if reason := _compiler(rank) or _advance(moment, actors):
        return "working", reason
    if finding.cause == Cause.GPU_FAILED:
        return "stuck", ""
    if reason := _first(_news(moment, each) for each in actors):
        return "undecided", reason
    if keeps_results:
        return "undecided", "the same exception keeps coming, but a container changes its size"
    if finding.peer_wait or finding.waits_on == WaitsOn.DEVICE:
        return _waiting_state(moment, actors)
    reason = _first(_unseen_work(moment, each) for each in actors) or _bystander(moment, polling)
    return ("undecided", reason) if reason else ("stuck", "")


def _awaited(moment: _Moment, polling: bool) -> list[Actor]:
    rank = moment.rank
    actors = awaited(rank, polling=polling) if rank.earlier else []
    on_device = moment.finding.waits_on == WaitsOn.DEVICE
    return [each for each in actors if each.process is rank.culprit.process or not on_device]


def _only_retries(moment: _Moment, actor: Actor) -> bool:
    """Or it only counts the tries of the thread that it waits for."""
    in_chain = any(actor.key == each.key for each in moment.rank.wait_chain)
    counts_tries = in_chain and moment.of(moment.rank.culprit).failures and not moment.of(actor).new_content
    return bool(moment.of(actor).failures or counts_tries)


def _waiting_state(moment: _Moment, actors: list[Actor]) -> tuple[RankState, str]:
    rank, wait = moment.rank, moment.finding.peer_wait
    late_rank = _first(_unseen_work(moment, each) for each in actors if each.process.rank is not None)
    # A pending collective is evidence in itself, so only a reading of the GPU may outweigh it.
    may_compute = wait is None or (wait.queued and rank.gpu is not None) or wait.kind == "compiled_step"
    if reason := late_rank or (device_computes(rank) if may_compute else ""):
        return "undecided", reason
    return "waits_on_peers" if wait else "waits_on_device", ""


def _take_in(before: StallHistory, rank: RankEvidence, finding: Finding, at: float) -> _Moment:
    threads, changes = {}, {}
    everyone = [Actor(process, thread) for process in rank.capture.processes for thread in process.threads]
    for actor in (each for each in everyone if each.stack):
        known = before.threads.get(name := _name(actor), History())
        history, found = compare(known, actor.thread.facts, at) if actor.thread.facts else (known, Changes())
        ran = _ran(rank, actor)
        # What changes around a thread that never runs is another's doing. The kernel is read a moment after the values.
        changes[name] = found if ran or known.ran else Changes(failures=found.failures)
        in_vain = (known.woke_in_vain or (ran and rank.earlier is not None)) and not changes[name].any
        threads[name] = replace(history, ran=ran, woke_in_vain=in_vain)
    bars, _, bar_seconds = follow_counts(before.bars, rank.capture.bars, at)
    names = [*before.names, *filter(None, map(_module, everyone)), *(each.command for each in rank.capture.processes)]
    positions = positions_of(rank, before.positions)
    after = StallHistory(threads, bars, positions, tuple(dict.fromkeys(names))[-_MOST_NAMES:], rank.device_marks.done)
    return _Moment(rank, finding, at, before, after, changes, bar_seconds is not None and bar_seconds <= DAY_SECONDS)


def _ran(rank: RankEvidence, actor: Actor) -> bool:
    """False only if the kernel shows it blocked, using no CPU and never waking."""
    thread = actor.thread
    if thread.running or not (thread.wakeups or thread.wait):
        return True
    if _is_in_the_same_sleep(rank, actor):
        return False
    return (rank.wakeups(actor) or 0) > thread.signalled or (rank.core_share(actor) or 0) > _IDLE_CORE_SHARE


def _is_in_the_same_sleep(rank: RankEvidence, actor: Actor) -> bool:
    """It is due to end when it was before, whatever signal has woken the thread meanwhile."""
    earlier = rank.earlier_threads.get(actor.key)
    then, now = (each.wait.seconds_left if each and each.wait else None for each in (earlier, actor.thread))
    if then is None or now is None or now < _SLEEP_ERROR_SECONDS:
        return False
    return abs(then - rank.seconds_apart - now) < min(_SLEEP_ERROR_SECONDS, rank.seconds_apart / 2)


def _advance(moment: _Moment, actors: list[Actor]) -> str:
    """What shows that the work will come to an end."""
    if reason := _first(_own_advance(moment, each) for each in actors):
        return reason
    if moment.rank.earlier and moment.after.marks_done > moment.before.marks_done:
        return "its device completes the steps that are queued"
    changes, trainer = list(map(moment.of, actors)), moment.rank.capture.processes[0]
    if moment.bar_ends and any(each.process is trainer and _ran(moment.rank, each) for each in actors):
        return "a progress bar nears its end"
    if any(each.new_value for each in changes) and any(each.fills_or_drains for each in changes):
        return "its values are new, and a container fills or drains"
    return ""


def _own_advance(moment: _Moment, actor: Actor) -> str:
    rank, changes = moment.rank, moment.of(actor)
    is_watched_child = actor.process.guarded and actor.process is not rank.capture.processes[0]
    if is_watched_child and not (rank.culprit.waits_for_file_lock or holds_lock_of(actor.process, rank.culprit)):
        return "it waits for a child process that is watched by itself"
    if _only_wants_lock(rank, actor):
        return ""
    if _nears_end(changes):
        return f"a count{_at(actor)} nears its end"
    if changes.new_task:
        return "a pool takes up new tasks"
    if (module := _module(actor)) and module not in moment.before.names:
        return "it imports new modules"
    moves = moves_data(rank, actor, moment.before.positions, new_values=changes.new_value)
    return "data is being read or written" if moves else ""


def _only_wants_lock(rank: RankEvidence, actor: Actor) -> bool:
    """Its tries are no work. Another thread may be found at a lock between two pieces of its work."""
    return actor is rank.culprit and actor.waits_for_file_lock


def _news(moment: _Moment, actor: Actor) -> str:
    """What is new, though it shows no end."""
    changes = moment.of(actor)
    if changes.count_moves:
        return f"a count{_at(actor)} moves, but starts again or would take over a day"
    if changes.new_line and not changes.new_value:
        return f"it reaches new lines{_at(actor)}"
    if changes.any:
        return f"values{_at(actor)} keep changing"
    started = (each for each in moment.rank.capture.processes if each.parent == actor.process.pid)
    is_new = any(each.command not in moment.before.names and not is_helper_process(each) for each in started)
    return "it starts new commands" if is_new and actor.waits_for_child_to_end else ""


def _unseen_work(moment: _Moment, actor: Actor) -> str:
    """Activity whose effect the sensors cannot see, so that no lack of news proves anything."""
    rank = moment.rank
    if _only_wants_lock(rank, actor) or is_helper_process(actor.process):
        return ""
    if _matches_pattern(actor) or _waits_for_gil(rank, actor):
        return ""
    if _hands_work_on(rank, actor) or (rank.computes(actor) and _is_out_of_sight(moment, actor)):
        return f"it computes inside a library or an extension{_at(actor)}"
    return _unseen_between_waits(rank, actor) if _ran(rank, actor) else ""


def _unseen_between_waits(rank: RankEvidence, actor: Actor) -> str:
    facts = actor.thread.facts
    if facts is None or facts.partial:
        awaits_batch = Mark.QUEUE in actor.doing and not actor.line and actor.marks & {Mark.WORKER, Mark.PIN_MEMORY}
        return "" if awaits_batch else f"its values{_at(actor)} cannot be read"
    if not _is_in_library(facts):
        return ""
    if moves_unseen(rank, actor):
        return f"a library reads or writes{_at(actor)}"
    return device_computes(rank) if actor.waits_in in ("", "futex") and facts.moved else ""


def _is_out_of_sight(moment: _Moment, actor: Actor) -> bool:
    facts = actor.thread.facts
    if facts is None or facts.partial or _is_in_library(facts):
        return True
    if actor.process is moment.rank.capture.processes[0]:
        # Python code stops for each of our looks, though on a crowded core the kernel may count that as no wake-up.
        return not (facts.moved or facts.runs_python) and moment.rank.wakeups(actor) == 0
    answers_checks = Mark.WORKER in actor.marks and 0 < (moment.rank.wakeups(actor) or 0) <= _MOST_SPIN_CHECKS
    return not (moment.history(actor).comes_back or answers_checks)


def _is_in_library(facts: ThreadFacts) -> bool:
    return 2 * facts.looks_in_library >= max(len(facts.lines), 1)


def _hands_work_on(rank: RankEvidence, actor: Actor) -> bool:
    in_native_call = actor.waits_in in ("", "futex") and not actor.doing & {Mark.QUEUE, Mark.EVENT, Mark.THREAD_LOCK}
    return bool(actor.stack and in_native_call and native_helpers(rank, actor))


def _matches_pattern(actor: Actor) -> bool:
    """One match has held the GIL since the last capture. A loop of short ones would let our probe answer."""
    facts = actor.thread.facts
    return actor.in_pattern_match and (facts is None or len(facts.lines) == 1)


def _waits_for_gil(rank: RankEvidence, actor: Actor) -> bool:
    """And whoever holds it is blocked, or will never finish."""
    asks = actor.waits_in == "futex" and (rank.wakeups(actor) or 0) >= _GIL_WAKEUPS_PER_SECOND * rank.seconds_apart
    at_work = any(rank.computes(each) and not _matches_pattern(each) for each in other_threads(actor))
    return rank.capture.probe_silent and actor.process is rank.capture.processes[0] and asks and not at_work


def _bystander(moment: _Moment, polling: bool) -> str:
    """Nothing shows who is to end this wait, so another's progress is only a reason to wait longer."""
    rank, first = moment.rank, moment.rank.wait_chain[0]
    waits = polling or bool(first.doing & {Mark.QUEUE, Mark.EVENT})
    if not waits or rank.culprit.waits_for_file_lock or rank.culprit.waits_for_network:
        return ""
    others = (each for each in bystanders(rank) if not moment.fails(each))
    gets_on = any(_nears_end(moment.of(each)) or (polling and _own_advance(moment, each)) for each in others)
    return "it waits while another thread or process gets on" if gets_on else ""


def _polls(moment: _Moment) -> bool:
    """It rests, wakes and rests again."""
    actor = moment.rank.culprit
    rests = actor.waits_in == "sleep" or Mark.EVENT in actor.doing
    woke = bool(moment.rank.wakeups(actor)) and not _is_in_the_same_sleep(moment.rank, actor)
    wakes = moment.history(actor).woke_in_vain or woke
    return (rests and wakes) or moment.fails(actor) or actor.waits_for_file_lock


def _ends_by_itself(moment: _Moment, actor: Actor) -> bool:
    history, facts, wait = moment.history(actor), actor.thread.facts, actor.thread.wait
    if Mark.RETRY in actor.doing:
        return True  # a library's retries are nearly always counted
    if trickles(moment.rank, actor):
        return True
    if moment.fails(actor):
        counts = (count for each in moment.rank.wait_chain for count in moment.history(each).counts.values())
        ends = any(not each.started_again and seconds_left(each, moment.at) <= HOUR_SECONDS for each in counts)
        return ends or bool(facts and facts.has_unread_limit)
    left = wait.seconds_left if wait else None
    return left is not None and left <= HOUR_SECONDS and not history.woke_in_vain


def _what_repeats(moment: _Moment) -> str:
    for actor in moment.rank.wait_chain:
        if failures := moment.of(actor).failures:
            return f"the same exception has come at least {failures} times{_at(actor)}, and only numbers move"
        if actor.line and moment.history(actor).woke_in_vain and Mark.WAITS_FOR_WORKER not in actor.doing:
            return f"it has gone round{_at(actor)} with no new value"
    return ""


def _debugger(rank: RankEvidence) -> str:
    """A person is at work on the process, so it is not frozen however long it stands."""
    for actor in rank.wait_chain:
        if actor.process.state == "traced" or Mark.REMOTE_DEBUGGER in actor.marks:
            return "a debugger has it paused"
        if Mark.DEBUGGER in actor.marks and (actor.process.at_terminal or Mark.PROMPT in actor.marks):
            return "a debugger is open at a terminal"
    return ""


def _compiler(rank: RankEvidence) -> str:
    compiling = Mark.COMPILER in rank.culprit.marks
    for process in rank.capture.processes[1:]:
        is_tool = process.command.startswith(COMPILER_COMMANDS) or (compiling and "compile_worker" in process.command)
        if is_tool and any(each.running for each in process.threads):
            return "a compiler is at work"
    return "a compiler is at work" if compiling and (rank.spinning or native_helpers(rank)) else ""


def _nears_end(changes: Changes) -> bool:
    return changes.seconds_to_end is not None and changes.seconds_to_end <= DAY_SECONDS


def _module(actor: Actor) -> str:
    """The one that it is importing."""
    files = (frame.file for frame in actor.stack if frame.function == "<module>")
    return next(files, "") if Mark.IMPORT in actor.marks else ""


def _name(actor: Actor) -> str:
    return f"{actor.process.pid}/{actor.thread.id}"


def _at(actor: Actor) -> str:
    return f" at {place_of(actor.line)}" if actor.line else ""


def _first(reasons: Iterable[str]) -> str:
    return next(filter(None, reasons), "")

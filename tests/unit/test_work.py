"""Work or hang, from the real sensor and the real rules, with no clock."""

import random
import socket
import subprocess
import sys
import threading
import time

import pytest
from msgspec.structs import replace

from sim.captures import capture_of
from stallguard.decide.rank.changes import History, compare
from stallguard.decide.rank.work import StallHistory, judge_work
from stallguard.explain.rank_evidence import RankEvidence
from stallguard.explain.stuck.rules import diagnose
from stallguard.ipc import messages
from stallguard.model.capture import Capture
from stallguard.model.facts import ThreadFacts
from stallguard.model.readings import GpuReading
from stallguard.model.stacks import FileLock, Frame, Process, Thread, Wait
from stallguard.probe import frames
from stallguard.probe.safety import raised_by_signal_handler
from stallguard.probe.session import Fit
from stallguard.probe.stall.looks import Looks
from stallguard.probe.stall.memory import own_memory
from stallguard.probe.stall.values import Look
from stallguard.sensors import source
from stallguard.sensors.waits import thread_wait
from support.jobs import until
from support.spellings import generated, states_of


@pytest.mark.parametrize("seed", [*range(9), *(pytest.param(n, marks=pytest.mark.slow) for n in range(9, 45))])
def test_every_spelling_gets_one_verdict(seed):
    state, scripts = generated(seed)
    assert {name: states_of(script) for name, script in scripts.items()} == {name: {state} for name in scripts}


LINES = (
    "fcntl.flock(file, LOCK_EX)",
    "with lock:",
    "answer = input()",
    "print(row)",
    "data = server.recv(1)",
    "os.system(command)",
    "pattern.match(text)",
    "time.sleep(1)",
)


def judged(kind, sensors, **words):
    """Over 20 s, beside a thread that counts down and a native one that reads. `words` replace those of the source."""
    history, earlier, found = StallHistory(), None, []
    for seconds in range(2, 22, 2):
        capture = capture_of(kind, 7, seconds, sensors=sensors)
        (process,) = capture.processes
        (thread,) = process.threads
        counter = capture_of("loop", 9, seconds).processes[0].threads[0]
        lock_file = "/cache/a.lock" if "exists" in words.get("calls", ()) else ""
        threads = (
            replace(thread, stack=tuple(replace(each, **words) for each in thread.stack), lock_file=lock_file),
            replace(counter, id=2, main=False),
            Thread(3, bytes_read=seconds * 10**6),
        )
        capture = replace(capture, processes=(replace(process, threads=threads),))
        rank = RankEvidence(capture, earlier, 2.0)
        history, work = judge_work(history, rank, diagnose(rank), seconds)
        earlier = capture
        found.append(work)
    return found


@pytest.mark.parametrize("sensors", ["work", "blind", "silent"])
@pytest.mark.parametrize("kind", ["lock", "socket", "nap", "retry", "poll", "loop", "spin", "export", "compute"])
def test_the_words_of_the_source_have_no_say(kind, sensors):
    without_source = judged(kind, sensors, code="")
    for code in LINES:
        for calls in ((), ("requests", "get"), ("exists", "sleep")):
            assert judged(kind, sensors, code=code, calls=calls, blocks=("try:", "while True:")) == without_source


WAITERS = """
import ctypes, threading
lock, libc, semaphore = threading.Lock(), ctypes.CDLL(None), ctypes.create_string_buffer(64)
lock.acquire(), libc.sem_init(semaphore, 0, 0)
for call, *arguments in ([lock.acquire], [libc.sem_wait, semaphore]):
    (thread := threading.Thread(target=call, args=arguments)).start()
    print(thread.native_id, flush=True)
"""


def test_a_wait_on_pythons_lock_is_told_from_one_inside_an_extension():
    """In a new process, since this one's stacks hold whatever other tests have left."""

    def endless_waits():
        waits = [thread_wait(process.pid, each, "S", {}, {}, is_native=False) for each in threads]
        return all(each and each.endless for each in waits) and waits

    with subprocess.Popen([sys.executable, "-c", WAITERS], stdout=subprocess.PIPE) as process:
        try:
            threads = [int(process.stdout.readline()) for _ in range(2)]
            assert [each.in_interpreter for each in until(endless_waits, "both to wait")] == [True, False]
        finally:
            process.kill()


@pytest.mark.parametrize(("looks_in_library", "state"), [(0, "stuck"), (4, "working")])
def test_a_librarys_transfer_counts_whatever_its_native_stack_says(looks_in_library, state):
    def capture(seconds):
        facts, wait = ThreadFacts((7,) * 4, looks_in_library=looks_in_library), Wait("futex", in_interpreter=True)
        thread = Thread(1, stack=(Frame("/job/train.py", 7, "step", True),), wait=wait, wakeups=1, facts=facts)
        return Capture((Process(1, threads=(thread, Thread(2, bytes_written=seconds * 10**6))),), 1)

    rank = RankEvidence(capture(4), capture(2), 2.0)
    assert judge_work(StallHistory(), rank, diagnose(rank), 4.0)[1].state == state


def judged_with(threads_at, **evidence):
    earlier, now = (Capture((Process(1, threads=threads_at(seconds)),), 1) for seconds in (2, 4))
    rank = RankEvidence(now, earlier, 2.0, **evidence)
    return diagnose(rank).cause, judge_work(StallHistory(), rank, diagnose(rank), 4.0)[1].state


def in_one_call(**fields):
    return Thread(1, stack=(Frame("/job/train.py", 7, "step", True),), facts=ThreadFacts((7,) * 4), **fields)


@pytest.mark.parametrize("share", [1.0, 0.3, 0.05, 0.001])
def test_a_thread_that_never_rests_gets_one_verdict_however_crowded_its_core(share):
    def alone(seconds):
        return (in_one_call(running=True, cpu_seconds=share * seconds, wakeups=1),)

    def with_helper(seconds):
        return in_one_call(wait=Wait("futex"), wakeups=1), Thread(2, running=True, cpu_seconds=share * seconds)

    assert [judged_with(each)[1] for each in (alone, with_helper)] == ["undecided"] * 2
    waiting_kernel = GpuReading(busy_percent=100, memory_busy_percent=0)
    assert judged_with(alone, gpu=waiting_kernel) == ("device_hang", "waits_on_device")


TORCH_SAVE = Frame("/e/site-packages/torch/serialization.py", 1, "save")


@pytest.mark.parametrize(
    ("calls", "said"),
    [
        ((), "It is always ready to run, and gets 1% of a crowded core."),
        ((TORCH_SAVE,), "Its innermost call is serialization.py:1 in save."),
    ],
)
def test_a_starved_thread_is_not_said_to_be_idle(calls, said):
    def capture(seconds):
        thread = in_one_call(running=True, cpu_seconds=0.01 * seconds)
        return Capture((Process(1, threads=(replace(thread, stack=(*calls, *thread.stack)),)),), 1)

    assert diagnose(RankEvidence(capture(4), capture(2), 2.0)).evidence == (said,)


@pytest.mark.parametrize(
    ("share", "queued", "state"), [(0.001, 0.95, "undecided"), (0.07, 0.9, "undecided"), (0.07, 0.3, "stuck")]
)
def test_a_helper_that_wakes_is_at_work_only_if_it_hardly_rests(share, queued, state):
    def threads(seconds):
        times = {"cpu_seconds": share * seconds, "queued_seconds": queued * seconds, "wakeups": 100 * seconds}
        return in_one_call(wait=Wait("futex"), wakeups=1), Thread(2, running=True, **times)

    assert judged_with(threads)[1] == state


def beside(kind, other_at):
    """The state of a rank after 10 s. `other_at` adds to the capture of its process, and returns the processes."""
    history, earlier = StallHistory(), None
    for seconds in range(2, 12, 2):
        capture = capture_of(kind, 7, seconds)
        capture = replace(capture, processes=other_at(capture.processes[0], seconds))
        rank = RankEvidence(capture, earlier, 2.0)
        (history, work), earlier = judge_work(history, rank, diagnose(rank), seconds), capture
    return work.state


@pytest.mark.parametrize(("kind", "state"), [("loop", "working"), ("poll", "stuck")])
def test_an_awaited_thread_that_takes_a_lock_file_for_each_item_is_judged_by_its_work(kind, state):
    def with_writer(process, seconds):
        (main,), (writer,) = process.threads, capture_of(kind, 9, seconds).processes[0].threads
        stack = (Frame("/env/site-packages/filelock/_api.py", 1, "acquire"), *writer.stack)
        return (replace(process, threads=(main, replace(writer, id=2, main=False, stack=stack))),)

    assert beside("lock", with_writer) == state


@pytest.mark.parametrize(("kind", "state"), [("loop", "working"), ("socket", "stuck")])
def test_a_watched_child_that_holds_the_polled_lock_file_is_judged_by_its_work(kind, state):
    def with_holder(process, seconds):
        threads = (replace(process.threads[0], lock_file="/cache/a.lock"),)
        holder = replace(capture_of(kind, 9, seconds).processes[0], pid=2, parent=1, guarded=True)
        return replace(process, threads=threads, locks=(FileLock("/cache/a.lock", holder_pid=2),)), holder

    assert beside("poll", with_holder) == state


def changes_in(captures):
    history, found = History(), []
    for number, facts in enumerate(captures):
        history, changes = compare(history, facts, 2.0 * number)
        found.append(changes)
    return found


def test_an_inner_loops_values_are_new_again_for_each_new_outer_value():
    def passes(outer):
        return changes_in(ThreadFacts(numbers={1: (outer(n // 5),), 2: (n % 5,)}) for n in range(40))[-10:]

    assert all(each.new_number for each in passes(lambda number: number))
    assert not any(each.any for each in passes(lambda number: 0))


def test_a_count_that_starts_again_shows_an_end_only_inside_one_that_does_not():
    def ends(outer):
        found = changes_in(ThreadFacts(counts={1: (outer(n // 4),), 2: (9 - n % 4,)}) for n in range(24))
        return [each.seconds_to_end is not None for each in found[-3:]]

    assert (ends(lambda number: 50 - number), ends(lambda number: 50)) == ([True] * 3, [False] * 3)


def test_work_inside_one_handler_is_no_retry():
    def failures(raised):
        return changes_in(ThreadFacts((1,), errors=(7,), errors_raised=raised(n)) for n in range(5))[-1].failures

    assert (failures(lambda n: n == 0), failures(lambda n: 1)) == (0, 5)


def test_a_message_that_does_not_decode_costs_no_other():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        theirs.sendall(b'{"type":"Samples","gc_seconds":"x"}\n\xff\n{"type":"TakeStacks","request":3}\n')
        *bad, good = messages.Channel(ours).receive(1)
    assert ([type(each) for each in bad], good) == ([messages.Unreadable] * 2, messages.TakeStacks(3))


def test_an_error_on_another_thread_is_no_signal_handlers():
    def handler(number, frame):
        raise TimeoutError

    def ask():
        with pytest.raises(TimeoutError) as caught:
            handler(14, sys._getframe())
        answers.append(raised_by_signal_handler(caught.value))

    answers = []
    (thread := threading.Thread(target=ask)).start()
    thread.join()
    assert answers == [False]


def test_a_generator_that_yields_during_the_walk_ends_no_fit():
    def batches():
        yield sys._getframe()

    fit, suspended = Fit(None, anchor=(0, batches.__code__)), batches()
    assert fit.is_on(next(suspended))
    assert not fit.is_on(sys._getframe())


def test_an_errors_text_runs_none_of_its_code():
    class OddError(OSError):
        def __str__(self):
            raise AssertionError

    assert frames.error_text(OddError(2, "No such file", "a.bin")) == "OddError: [Errno 2] No such file 'a.bin'"


def test_a_script_that_is_edited_during_the_run_shows_no_wrong_line(tmp_path, monkeypatch):
    for name in ("read.py", "edited.py"):
        (tmp_path / name).write_text("runs()")
    monkeypatch.setattr(source, "_WATCHING_SINCE", float("inf"))
    assert source.code_at("read.py", 1, str(tmp_path), ()) == "runs()"
    monkeypatch.setattr(source, "_WATCHING_SINCE", 0.0)
    for name in ("read.py", "edited.py"):
        (tmp_path / name).write_text("never_ran()")
    assert [source.code_at(name, 1, str(tmp_path), ()) for name in ("read.py", "edited.py")] == ["runs()", ""]


def test_attributes_are_read_past_a_gap_and_a_deep_clock_is_not():
    class Holder:
        pass

    outer, inner = Holder(), Holder()
    outer.inner, outer.began, inner.ticks, inner.stamp = inner, time.time(), 4321, time.time() + 1
    with own_memory() as memory:
        (look := Look(memory)).read_values([(0, id(outer))])
    assert set(look.numbers.values()) == {outer.began, 4321}


def test_source_on_a_disk_that_hangs_costs_only_its_lines(tmp_path, monkeypatch):
    answers, stack = threading.Event(), (Frame("on_a_dead_mount.py", 1, "load", True),)
    monkeypatch.setattr(source, "_lines", lambda path: answers.wait())
    monkeypatch.setattr(source, "_PATIENCE_SECONDS", 0.01)
    assert source.with_source(stack, str(tmp_path), ()) == stack
    answers.set()


@pytest.mark.parametrize(
    ("line", "state"),
    [
        ("while not done: pass", "stuck"),
        ("while not done: random.shuffle(pool)", "stuck"),
        ("native_call()", "undecided"),
    ],
)
def test_python_is_told_from_one_native_call_though_the_kernel_counts_no_wake_up(line, state):
    (gate := threading.Lock()).acquire()
    names = {"done": [], "random": random, "pool": [3] * 16, "native_call": gate.acquire}
    thread = threading.Thread(target=exec, args=[compile(line, "/job/train.py", "exec"), names], daemon=True)
    thread.start()
    looks, history, earlier = Looks(), StallHistory(), None
    try:
        until(lambda: frames.stack_of(frames.current_frames()[thread.ident])[0].file != threading.__file__, "the line")
        for turn in range(1, 4):
            for _ in range(12):
                time.sleep(0.001)
                looks._look({thread.ident: frames.current_frames()[thread.ident]}, thread.ident, ())
            frame = frames.current_frames()[thread.ident]
            facts = looks.take({thread.ident: frame}, thread.ident, ())[thread.ident]
            stack = source.mark_users(frames.stack_of(frame))
            found = Thread(1, "", stack, running=True, cpu_seconds=2.0 * turn, wakeups=1, facts=facts)
            rank = RankEvidence(capture := Capture((Process(1, threads=(found,)),), 1), earlier, 2.0, "step")
            (history, work), earlier = judge_work(history, rank, diagnose(rank), 2.0 * turn), capture
    finally:
        names["done"].append(True)
        gate.release()
        thread.join()
    assert work.state == state

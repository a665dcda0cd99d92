"""Long work that advances, and hangs that look busy. Neither has any help from the script."""

import textwrap

import pytest

from support.jobs import words

PREAMBLE = """
import asyncio, concurrent.futures, hashlib, itertools, json, multiprocessing, os, queue, random, socket, sqlite3
import subprocess, sys, threading, time, urllib.request
import stallguard
from support.loops import answering_server, silent_server, warm_up
fork = multiprocessing.get_context("fork")
def score(item=0):
    time.sleep(0.1)
    return item
def evaluate():
    for item in range(130):
        score(item)
guard = stallguard.watch().__enter__()
warm_up(guard)
"""

ADVANCING = {
    "a_comprehension": "results = [score(item) for item in range(130)]",
    "a_sum_over_a_generator": "total = sum(score(item) for item in range(130))",
    "a_map_in_native_code": "results = list(map(score, range(130)))",
    "nested_loops": """
        for name in "abcdefghijklm":
            for seed in range(10):
                score(seed)
    """,
    "a_generator_of_equal_objects": """
        def episodes():
            for _ in range(130):
                yield object()
        for episode in episodes():
            score()
    """,
    "a_loop_that_skips_some_bad_items": """
        for item in range(130):
            try:
                score(1 / (item % 3))
            except ZeroDivisionError:
                time.sleep(0.1)
    """,
    "lines_of_a_file": """
        open("prompts.txt", "w").writelines(f"prompt {n}\\n" for n in range(130))
        for line in open("prompts.txt"):
            score(line)
    """,
    "a_thread_pool": "list(concurrent.futures.ThreadPoolExecutor(2).map(score, range(260)))",
    "futures_as_they_complete": """
        pool = concurrent.futures.ThreadPoolExecutor(2)
        for future in concurrent.futures.as_completed([pool.submit(score, n) for n in range(260)]):
            future.result()
    """,
    "a_process_pool": "fork.Pool(2).map(score, range(260))",
    "one_long_task_in_a_process_pool": "concurrent.futures.ProcessPoolExecutor(1, fork).submit(evaluate).result()",
    "a_child_that_is_polled": """
        (child := fork.Process(target=evaluate)).start()
        while child.is_alive():
            time.sleep(0.5)
    """,
    "a_thread_that_sets_an_event": """
        done = threading.Event()
        def run():
            evaluate()
            done.set()
        threading.Thread(target=run).start()
        done.wait()
    """,
    "a_thread_that_holds_the_lock": """
        lock = threading.Lock()
        def refresh():
            with lock:
                evaluate()
        threading.Thread(target=refresh).start()
        time.sleep(0.2)
        with lock:
            pass
    """,
    "a_result_through_a_queue": """
        results = fork.Queue()
        fork.Process(target=lambda: results.put(evaluate())).start()
        results.get()
    """,
    "coroutines": """
        async def ask():
            for prompt in range(130):
                await asyncio.sleep(0.1)
        asyncio.run(ask())
    """,
    "a_shell_loop": 'subprocess.run("for n in $(seq 26); do sh -c \\"sleep 0.5; : $n\\"; done", shell=True)',
    "a_bar_updated_by_hand": """
        from tqdm import tqdm
        with tqdm(total=130) as bar:
            while bar.n < 130:
                time.sleep(0.1)
                bar.update()
    """,
    "episodes_until_enough_steps": """
        steps = 0
        while steps < 130:
            steps += 1 + score()
    """,
    "gathered_requests": """
        async def ask(prompt, limit):
            async with limit:
                await asyncio.sleep(0.2)
        async def ask_all():
            limit = asyncio.Semaphore(2)
            await asyncio.gather(*(ask(prompt, limit) for prompt in range(130)))
        asyncio.run(ask_all())
    """,
    "a_thread_that_reports_through_a_callback": """
        results = queue.Queue()
        threading.Thread(target=lambda report: report(evaluate()), args=[results.put]).start()
        results.get()
    """,
    "an_array_that_converges_in_place": """
        import numpy
        state = numpy.ones(50)
        while state[0] > 0.99**130:
            state *= 0.99
            time.sleep(0.1)
    """,
    "a_count_two_objects_deep": """
        class Holder:
            pass
        agent = Holder(); agent.env = Holder(); agent.env.ticks = 0
        while agent.env.ticks != 130:
            agent.env.ticks += 1
            time.sleep(0.1)
    """,
    "one_long_call_into_the_standard_library": """
        import difflib, signal
        signal.signal(signal.SIGALRM, lambda *_: sys.exit()), signal.alarm(13)
        difflib.SequenceMatcher(None, "ab" * 10**5, "ba" * 10**5, False).ratio()
    """,
    "a_loop_in_a_library": """
        os.mkdir("site-packages"), sys.path.append(os.path.abspath("site-packages"))
        open("site-packages/pages.py", "w").write(
            "import time\\ndef fetch(page=0):\\n while page != 130: page += 1; time.sleep(0.1)"
        )
        import pages
        pages.fetch()
    """,
    "a_child_with_no_code_of_the_users": """
        subprocess.run([sys.executable, "-c", "import time\\nfor task in range(26): time.sleep(0.5)"])
    """,
    "a_work_list_that_shrinks": """
        todo = list(range(130))
        while todo:
            score(todo.pop())
    """,
}  # fmt: skip

# name: (cause, words that the verdict holds, script)
BUSY = {
    "polls_a_job_that_stays_pending": ("network", [], """
        url = answering_server(b'{"state": "pending"}' + b" " * 9000)
        while json.load(urllib.request.urlopen(url))["state"] != "done":
            time.sleep(0.3)
    """),
    "polls_a_queue_beside_a_monitor_that_keeps_its_readings": ("user_code", ["queue"], """
        readings, batches = [], queue.Queue()
        def monitor():
            while True:
                readings.append(time.monotonic())
                time.sleep(0.2)
        def next_batch():
            while True:
                try:
                    return batches.get(timeout=0.5)
                except queue.Empty:
                    pass
        threading.Thread(target=monitor, daemon=True).start()
        next_batch()
    """),
    "reads_keep_alives": ("network", [], """
        server = silent_server()
        client, peer = socket.create_connection(server.getsockname()), server.accept()[0]
        threading.Thread(target=lambda: [(peer.send(b"\\n"), time.sleep(0.2)) for _ in itertools.count()]).start()
        for line in client.makefile():
            if line.strip():
                break
    """),
    "rereads_a_manifest": ("user_code", ["gone round"], """
        open("manifest", "w").write("x" * 99_999)
        while "ready" not in open("manifest").read():
            time.sleep(0.1)
    """),
    "a_busy_inner_loop_in_a_poll": ("user_code", ["gone round"], """
        while not os.path.exists("ready"):
            for shard in range(10):
                os.path.exists(f"shard-{shard}")
                time.sleep(0.05)
    """),
    "a_new_child_for_each_failed_try": ("subprocess", [], """
        while subprocess.run(f"head -c 99999 {sys.executable} > part; sleep 0.4; false", shell=True).returncode:
            pass
    """),
    "retries_by_recursion": ("user_code", [], """
        def load(name):
            try:
                return open(name)
            except OSError:
                time.sleep(0.3)
                return load(name)
        load("missing")
    """),
    "retries_with_growing_delays": ("network", ["refused"], """
        delay = 0.1
        with silent_server() as closed:
            address = closed.getsockname()
        for attempt in itertools.count():
            try:
                socket.create_connection(address)
                break
            except OSError:
                time.sleep(delay := min(delay * 1.5, 1))
    """),
    "rejects_every_item_of_a_short_cycle": ("busy_loop", [], """
        for item in itertools.cycle([3, 3, 4]):
            if item < 0:
                break
    """),
    "spins_after_its_last_file": ("busy_loop", [], """
        def samples(files):
            while True:
                for name in files:
                    yield name
        list(samples(iter(["a", "b"])))
    """),
    "a_dead_queue_beside_a_monitor_that_counts": ("user_code", ["empty queue"], """
        def monitor(readings):
            while True:
                readings.append(time.time()), time.sleep(0.2)
        threading.Thread(target=monitor, args=[[]]).start()
        queue.Queue().get()
    """),
    "polls_at_full_speed": ("busy_loop", [], """
        while not os.path.exists("ready"):
            pass
    """),
    "reshuffles_many_equal_values": ("busy_loop", [], """
        labels = [3] * 50_000
        while labels[0] == 3:
            random.shuffle(labels)
    """),
    "waits_beside_a_thread_that_evaluates": ("deadlock", [], """
        threading.Thread(target=lambda: [score(n) for n in range(9999)]).start()
        (lock := threading.Lock()).acquire()
        lock.acquire()
    """),
    "waits_for_a_lock_beside_an_upload": ("deadlock", [], """
        server = silent_server()
        client, peer = socket.create_connection(server.getsockname()), server.accept()[0]
        def upload():
            while True:
                client.sendall(bytes(10**5)), peer.recv(10**5, socket.MSG_WAITALL), time.sleep(0.02)
        def take_twice(lock):
            lock.acquire()
            with lock:
                pass
        threading.Thread(target=upload).start()
        take_twice(threading.Lock())
    """),
    "a_step_blocks_in_a_library_that_wakes_now_and_then": ("network", [], """
        server, sent = silent_server(), []
        open("tracker.py", "w").write(
            "def send(peer):\\n while True:\\n  try: return peer.recv(1)\\n  except TimeoutError: pass"
        )
        os.renames("tracker.py", "site-packages/tracker.py"), sys.path.append(os.path.abspath("site-packages"))
        import tracker
        for step in guard.iterate(range(99)):
            sent.append(step < 9 or tracker.send(socket.create_connection(server.getsockname(), timeout=0.5)))
    """),
    "a_joined_thread_that_retries": ("user_code", [], """
        def upload():
            while True:
                try:
                    return os.stat("/mount/gone")
                except OSError:
                    time.sleep(0.2)
        (thread := threading.Thread(target=upload)).start()
        thread.join()
    """),
}  # fmt: skip

# Their values are new for ever, so nothing proves that they hang.
CHANGING = {
    "rejects_every_item_of_a_cycle": """
        for item in itertools.cycle(range(10**6)):
            if item < 0:
                break
    """,
    "a_coroutine_that_retries": """
        async def fetch(attempt):
            raise OSError(attempt)
        async def main():
            for attempt in itertools.count():
                try:
                    return await fetch(attempt)
                except OSError:
                    await asyncio.sleep(0.2)
        asyncio.run(main())
    """,
    "tries_other_samples_for_ever": """
        def decode(index):
            time.sleep(0.1)
        while decode(random.randrange(10**6)) is None:
            pass
    """,
}  # fmt: skip


@pytest.mark.healthy
@pytest.mark.parametrize("name", ADVANCING)
@pytest.mark.slow_variants(
    "a_sum_over",
    "nested_loops",
    "futures_as_they",
    "one_long_task",
    "a_child_that_is_polled",
    "a_thread_that_sets",
    "a_thread_that_reports",
    "gathered_requests",
    "episodes_until",
    "a_work_list",
    "a_generator_of_equal",
)
def test_long_work_is_left_alone(launch, name):
    job = launch(PREAMBLE + textwrap.dedent(ADVANCING[name]), timeout=7, abort_after=7)
    job.is_seen_standing_for(7)
    job.ends_well()


@pytest.mark.parametrize("name", BUSY)
def test_a_hang_that_looks_busy_is_named(launch, name):
    cause, mentions, body = BUSY[name]
    job = launch(PREAMBLE + textwrap.dedent(body), timeout=5)
    job.wait_for(lambda: job.incidents("freeze") or (job.is_seen_standing_for(0).seconds > 40), "a verdict")
    (incident,) = job.incidents("freeze")
    if incident.cause == "unknown" and "wakes_now_and_then" in name:  # a capture may find it between two waits
        incident = job.verdict(cause=cause)
    assert incident.cause == cause, incident
    assert all(word in words(incident) for word in mentions), incident


@pytest.mark.parametrize("name", CHANGING)
@pytest.mark.slow_variants("rejects_every")
def test_a_hang_whose_values_change_is_reported_late_and_not_aborted(launch, name):
    job = launch(PREAMBLE + textwrap.dedent(CHANGING[name]), timeout=1, abort_after=1)
    incident = job.verdict(cause="unknown")
    assert "cannot tell" in incident.summary and incident.seconds >= 15, incident
    assert job.process.poll() is None


ENDS_BY_ITSELF = {
    "one_sleep": "time.sleep(14)",
    "one_sleep_through_signals": """
        import signal
        signal.signal(signal.SIGALRM, lambda *_: None)
        signal.setitimer(signal.ITIMER_REAL, 1, 1)
        time.sleep(14)
        signal.setitimer(signal.ITIMER_REAL, 0)
    """,
    "one_sleep_of_a_queues_producer": """
        items = queue.Queue()
        def hand_over(item):
            items.put(item)
        def produce(items):
            time.sleep(14)
            hand_over(1)
        threading.Thread(target=produce, args=[items]).start()
        items.get()
    """,
    "a_counted_retry": """
        attempt = 0
        while attempt < 70:
            try:
                os.stat("missing")
            except OSError:
                attempt += 1
                time.sleep(0.2)
    """,
}


@pytest.mark.parametrize("name", ENDS_BY_ITSELF)
def test_a_wait_that_ends_by_itself_is_reported_and_not_aborted(launch, name):
    job = launch(PREAMBLE + textwrap.dedent(ENDS_BY_ITSELF[name]), timeout=4, abort_after=4)
    assert job.finish() == 0, job.output
    assert [each.cause for each in job.incidents("freeze")] == ["user_code"]


@pytest.mark.healthy
def test_work_under_a_lock_file_is_no_wait_for_it(launch):
    body = """
        import numpy
        def prepare(lock_file):
            while os.path.exists(lock_file):
                time.sleep(1)
            open(lock_file, "w").close()
            matrix, end = numpy.eye(900), threading.Timer(14, int)
            end.start()
            while end.is_alive():
                numpy.linalg.svd(matrix + 1)
        prepare("prepare.lock")
    """
    job = launch(PREAMBLE + textwrap.dedent(body), timeout=4, abort_after=4)
    job.is_seen_standing_for(7)
    job.ends_well()


def test_taking_native_stacks_does_not_make_one_wait_look_like_a_poll(launch):
    job = launch(f"import jax\njax.numpy.ones(1)\n{PREAMBLE}threading.Event().wait()", timeout=10)
    job.verdict()
    stall = job.is_seen_standing_for(14)
    assert (stall.state, stall.polling, "gone round" in " ".join(stall.notes)) == ("stuck", False, False)
    assert "native" in next(job.directory.rglob("stacks.json")).read_text()


@pytest.mark.slow
def test_an_answer_that_trickles_in_is_not_aborted(launch):
    body = """
        server = silent_server()
        client, peer = socket.create_connection(server.getsockname()), server.accept()[0]
        threading.Thread(target=lambda: [(peer.send(b"x" * 150), time.sleep(0.25)) for _ in range(80)]).start()
        client.makefile("rb").read(80 * 150)
    """
    job = launch(PREAMBLE + textwrap.dedent(body), timeout=4, abort_after=4)
    assert job.finish() == 0, job.output
    assert [each.cause for each in job.incidents("freeze")] == ["network"]


@pytest.mark.slow
@pytest.mark.healthy
def test_a_poll_outlives_the_thread_that_fills_its_list(launch):
    body = """
        results = []
        def work():
            while len(results) != 130:
                results.append(score(random.random()))
        def wait_until(is_done):
            while not is_done():
                time.sleep(0.5)
        threading.Thread(target=work).start()
        wait_until(lambda: len(results) == 130)
    """
    job = launch(PREAMBLE + textwrap.dedent(body), timeout=5, abort_after=5)
    job.is_seen_standing_for(7)
    job.ends_well()


BROKEN = {
    "looking_raises": "stallguard.probe.stall.looks.Looks._look = None",
    "stacks_raise": "stallguard.probe.frames.all_threads = None",
    "values_cannot_be_read": "stallguard.probe.stall.looks.can_read_values = bool",
    "a_message_does_not_decode": "stallguard.probe.service.progress_bars = lambda: 0.5",
}


@pytest.mark.healthy
@pytest.mark.parametrize("name", BROKEN)
def test_work_outlives_a_sensor_that_fails(launch, name):
    job = launch(f"{PREAMBLE}{BROKEN[name]}\nevaluate()", timeout=4, abort_after=4, env={"STALLGUARD_STRICT": ""})
    assert job.is_seen_standing_for(8).state == "undecided"
    job.ends_well()
    assert len(job.said) == 2, job.output


def test_one_long_native_call_is_undecided_and_is_not_aborted(launch):
    job = launch(PREAMBLE + 'hashlib.pbkdf2_hmac("sha512", b"", b"", 2**31 - 1)  # culprit', timeout=1, abort_after=1)
    assert "cannot tell" in job.verdict().summary
    job.is_seen_standing_for(22)
    assert job.process.poll() is None


def test_watching_loops_keeps_nothing_alive_and_displaces_no_tracer(launch):
    body = """
        import gc, weakref
        class Activations:
            pass
        def trace(frame, event, argument):
            return None
        def run():
            for number in range(90):
                alive.add(activations := Activations())
                score()
                del activations
                assert not alive
        gc.disable()
        alive = weakref.WeakSet()
        sys.settrace(trace)
        run()
        assert sys.gettrace() is trace and sys.getprofile() is None
    """
    job = launch(PREAMBLE + textwrap.dedent(body), timeout=7)
    assert job.is_seen_standing_for(5)
    job.ends_well()

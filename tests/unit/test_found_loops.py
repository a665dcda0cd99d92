"""Which loops make a fit, and which deadline fits a pause between its passes."""

import sys

import pytest

from stallguard.adapters.loops.follower import Follower
from stallguard.adapters.loops.nest import loops_around
from stallguard.adapters.loops.pauses import Pauses
from stallguard.ipc.heartbeat import EPOCH
from stallguard.model.contexts import BETWEEN_LOOPS, EPOCH_END, EVAL_STEP, STEP
from stallguard.probe.progress import Progress
from stallguard.probe.session import Fit

FILES = {
    "/env/site-packages/sweeper/run.py": (
        "def sweep(trial):\n    for _ in [1]:\n        if found := trial():\n            return found"
    ),
    "/env/site-packages/agent/ppo.py": (
        "def learn(update):\n    while True:\n        if found := train(update):\n            return found\n"
        "def train(update):\n    for _ in [1, 2]:\n        if found := update():\n            return found"
    ),
    "/env/site-packages/IPython/shell.py": (
        "def run_cell(cell):\n    for _ in [1]:\n        if found := cell():\n            return found"
    ),
    "/home/train.py": (
        "def epochs(then):\n    for epoch in [1]:\n        if found := batches(then):\n            return found\n"
        "def batches(then):\n    for batch in [1]:\n        if found := then():\n            return found"
    ),
}


@pytest.mark.parametrize(
    ("call", "owners", "runs_the_fit"),
    [
        ("epochs(update)", 1, "epochs"),
        ("sweep(lambda: epochs(update))", 1, "epochs"),
        ("epochs(lambda: learn(update))", 1, "learn"),
        ("learn(lambda: batches(update))", 1, "batches"),
        ("learn(lambda: batches(update))", 2, "learn"),
        ("run_cell(lambda: batches(update))", 2, "batches"),
        ("run_cell(update)", 1, "nothing"),
    ],
)
def test_a_fit_is_the_loops_of_one_owner(call, owners, runs_the_fit):
    def update():
        found = loops_around(sys._getframe(), owners)
        return found[0].f_code.co_name if found else "nothing"

    names = {"update": update}
    for file, source in FILES.items():
        exec(compile(source, file, "exec"), names)
    assert eval(call, names) == runs_the_fit


def contexts_of(*gaps, context=STEP):
    """The context in which each gap ends. A gap is the places at which it is sampled, one a second."""
    pauses, now, reached = Pauses(), 0, []
    for steps, places in enumerate(gaps):
        current = context
        for place in places:
            now += 1
            current = pauses.context_for(current, steps, place, now)
        reached.append(current)
    return reached


def test_a_pause_in_the_loop_that_takes_steps_has_the_steps_deadline():
    assert contexts_of([None] * 60) == [STEP]


def test_code_that_has_not_been_seen_before_may_take_its_time():
    assert contexts_of(["rollout"], ["rollout"], ["upload"] * 60)[-1] == BETWEEN_LOOPS


def test_code_that_has_been_quick_before_has_the_steps_deadline():
    assert contexts_of(["rollout"], ["rollout"] * 60) == [STEP, STEP]


def test_code_that_is_slow_each_time_comes_to_have_a_deadline_of_its_own():
    assert contexts_of(*[["evaluate"] * 30] * 3) == [BETWEEN_LOOPS, BETWEEN_LOOPS, EPOCH_END]


def test_a_poll_over_two_lines_is_not_taken_for_progress_for_ever():
    pauses, context, changes = Pauses(), STEP, 0
    for steps in range(2):
        for second in range(9):
            pauses.context_for(STEP, steps, "slow", 10 * steps + second)
    for second in range(60):
        before, context = context, pauses.context_for(context, 2, ["new", "slow"][second % 2], 100 + second)
        changes += context != before
    assert (context, changes) == (BETWEEN_LOOPS, 2)


def test_what_a_loaders_hooks_have_said_stands():
    assert contexts_of(["evaluate"] * 30, context=EVAL_STEP) == [EVAL_STEP]


class Script:
    """Runs a loop with a follower. It calls `update()` for a step, and `look()` for a sample, which takes a second."""

    def __init__(self, monkeypatch):
        self.progress, self.follower, self.now = Progress(), None, 0
        monkeypatch.setattr("stallguard.adapters.loops.follower.monotonic", lambda: self.now)

    def update(self):
        _, nest = loops_around(sys._getframe(1))
        self.follower = self.follower or Follower(self, nest, sys._getframe(1))
        if self.follower.has_seen_it_outside:
            self.follower.updates_in(nest)
        self.progress.step_begins(0, 0)

    def look(self, times=1):
        for _ in range(times if self.follower else 0):
            self.now += 1
            self.follower.look(Fit(None), sys._getframe(1))
        return self.progress.context


@pytest.fixture
def script(monkeypatch):
    return Script(monkeypatch)


def test_a_loop_over_optimizers_is_part_of_a_step_but_the_end_of_an_epoch_is_not(script):
    for _epoch in range(1):
        for batch in range(30):
            script.look()
            for _optimizer in range(2):
                script.update()
            if batch == 29:
                in_the_batch = script.look(9)
        after_the_epoch = script.look(9)
    assert (in_the_batch, after_the_epoch) == (STEP, BETWEEN_LOOPS)


def test_a_second_phase_takes_steps_too_and_what_follows_it_does_not(script):
    for _fold in range(1):
        for _ in range(5):
            script.update(), script.look()
        for batch in range(50):
            script.update(), script.look()
            if batch == 3:
                in_the_batch = script.look(9)
        after_both = script.look(9)
    assert (in_the_batch, after_both) == (STEP, BETWEEN_LOOPS)


def test_only_the_first_fetch_of_a_pass_may_take_its_time(script):
    fetches = []

    def batches():
        for _ in range(2):
            fetches.append(script.look(9))
            yield

    for _epoch in range(2):
        for _ in batches():
            script.update(), script.update()
    assert fetches[1:] == [STEP, BETWEEN_LOOPS, STEP]


def test_a_variable_that_one_sample_cannot_read_begins_no_epoch(script, monkeypatch):
    for _epoch in range(3):
        for _ in range(4):
            script.update(), script.look()
            with monkeypatch.context() as patch:
                patch.setattr("stallguard.adapters.loops.nest.variables_of", lambda *_: {})
                script.look()
    assert script.progress.cells[EPOCH] == 2

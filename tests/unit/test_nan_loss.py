"""When a loss counts as staying NaN, from what each kind of loop shows of it."""

import math
import weakref
from unittest import mock

import numpy
import pytest

from stallguard.adapters.loops.loss import look_for_loss
from stallguard.explain.nan_loss import nan_loss
from stallguard.probe.loss import LossWatch, host_number
from stallguard.probe.progress import Progress
from stallguard.probe.stall.memory import variable_of_caller

NAN, INF = math.nan, math.inf


def first_finding(losses, every=None, step_seconds=0.1):
    """The step at which it is reported, and what is said. With `every`, only a logger's rows are seen."""
    watch = LossWatch()
    for step, loss in enumerate(losses):
        if step % (every or watch.stride) == 0:
            with mock.patch("stallguard.probe.loss.monotonic", return_value=step * step_seconds):
                watch.note(loss, step, "the test")
        if finding := nan_loss(watch.bad):
            return step, finding
    return None


def test_it_is_reported_after_a_hundred_steps_with_the_last_finite_loss():
    step, finding = first_finding([0.5] * 40 + [NAN] * 500)
    assert (step, finding.predicate) == (147, "has a loss that stays NaN")
    assert "0.5, at step 32" in finding.evidence[1] and "step 32 or earlier" in finding.advice


def test_very_quick_steps_are_looked_at_less_often():
    step, finding = first_finding([0.5] * 40 + [NAN] * 500, step_seconds=0.0005)
    assert step == 227 and "0.5, at step 16" in finding.evidence[1]


def test_a_loss_that_was_never_finite_points_to_the_inputs():
    step, finding = first_finding([-INF] * 500)
    assert (step, finding.predicate) == (99, "has a loss that stays infinite")
    assert "inputs" in finding.advice


PASSING = {
    "a_burst": [0.5] * 16 + [NAN] * 99 + [0.5] * 999,
    "at_each_step_that_is_looked_at": [NAN, *[0.5] * 15] * 99,
    "most_steps": [*[INF] * 90, 0.5] * 99,
}


@pytest.mark.parametrize("name", PASSING)
def test_nans_that_pass_are_not(name):
    assert first_finding(PASSING[name]) is None


def test_a_logger_must_show_five_bad_rows():
    assert first_finding([0.5] + [NAN] * 2499, every=500) is None
    assert first_finding([0.5] + [NAN] * 2500, every=500)[0] == 2500


class OnADevice:
    def __float__(self):
        raise AssertionError("this waits for the device")

    item = __float__


def test_only_what_is_on_the_host_is_read():
    assert [host_number(each) for each in (1, 0.5, numpy.float16(2), numpy.array([3.0]))] == [1, 0.5, 2, 3]
    assert [host_number(each) for each in (OnADevice(), None, "nan", numpy.ones(2), numpy.array("x"))] == [None] * 5


def test_a_variable_that_the_loop_leaves_alone_counts_once():
    progress, loss = Progress(), float("nan")
    for _ in range(200):
        look_for_loss(progress)
    assert math.isnan(loss) and progress.loss.bad.steps_seen == 1


def test_reading_a_variable_keeps_nothing_alive_and_leaves_locals_alone():
    import sys

    settings = locals()
    before = set(settings)
    assert variable_of_caller(sys._getframe(), "loss") is None
    loss, batch = 0.25, OnADevice()
    alive = weakref.ref(batch)
    assert variable_of_caller(sys._getframe(), "loss") is loss
    del batch
    assert alive() is None and set(settings) == before

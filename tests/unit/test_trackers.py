"""What all trackers share, and the parts of each that need no job."""

import sys
import threading
import types
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from stallguard.decide.job.alerts import tracker_rank
from stallguard.model.incident import Cause
from stallguard.model.speedups import Speedup
from stallguard.model.tracker import Advice, Point, Run, Update, Verdict
from stallguard.trackers import finders, mlflow, tensorboard, web
from stallguard.trackers.interface import BaseLink
from stallguard.trackers.wandb.settings import WandbRun
from stallguard.trackers.wandb.tag import add_tag
from stallguard.watchdog.tracker_feed import Feed
from stallguard.watchdog.tracking import say_the_same
from stallguard.watchdog.workers import Worker
from support.boards import board
from support.evidence import ON_SOCKET, job, rank, verdict_on
from support.jobs import free_port

FREEZE = verdict_on(rank(0, ON_SOCKET, world=1))
WORKERS = Speedup("Set num_workers=8.", 5.4, "loader", {"num_workers": 8})


def verdict(cause, stacks=""):
    return Verdict(replace(FREEZE, cause=cause), {"cause": cause.value}, f"It is {cause.value}.", stacks)


class Flaky(BaseLink):
    name, is_down = "Flaky", True

    def send(self, update):
        if self.is_down:
            raise ConnectionError(0, "no answer")
        self.taken = update


def test_a_tracker_that_comes_back_gets_the_corrected_cause_and_all_it_missed():
    said = []
    link = Flaky(Run("flaky", "1"), said.append)
    feed = Feed(link, Worker("test", lambda name, error: said.append(error)))
    feed.send_now(Update((Point(1.0, 1, {}),), (verdict(Cause.USER_CODE, "the stacks"),)))
    feed.advise(Advice((WORKERS,), "advice"))
    feed.send_now(Update((Point(2.0, 2, {}),), (verdict(Cause.NETWORK),)))
    assert feed.worker.drain(60)
    link.is_down = False
    feed.send_now()
    assert feed.worker.drain(60)
    assert [(each.incident.cause, each.stacks) for each in link.taken.verdicts] == [("network", "the stacks")]
    assert ([each.step for each in link.taken.points], link.taken.advice.text) == ([1, 2], "advice")
    assert set(said) == {"Flaky did not take the verdict (no answer). It will be sent again."}


def test_a_run_gets_no_point_of_the_run_before_it():
    link, old, new = Flaky(Run("flaky", "2"), print), Point(100.0, 750, {}), Point(102.0, 9, {})
    feed = Feed(link, Worker("test", print), earlier_point=old)
    feed.follow(link.run, old)
    feed.send_now(Update(points=(old,)))
    feed.follow(link.run, new)
    assert feed.worker.drain(60)
    link.is_down = False
    feed.send_now()
    assert feed.worker.drain(60)
    assert link.taken.points == (new,)


def test_a_writer_on_every_rank_does_not_silence_the_rank_that_has_the_wandb_run():
    first, last = rank(0, has_tracker=True), rank(1, has_tracker=True)
    assert tracker_rank(job(first, last)) == 0
    assert tracker_rank(job(first, replace(last, tracker_url="https://wandb.example/runs/1"))) == 1


def test_advice_that_only_wavers_is_not_sent_again():
    assert say_the_same([WORKERS], [replace(WORKERS, times=5.1, change="Other words.")])
    assert not say_the_same([WORKERS], [replace(WORKERS, times=2.0)])
    assert not say_the_same([WORKERS], [replace(WORKERS, settings={"num_workers": 4})])
    assert not say_the_same([WORKERS], [])


@settings(derandomize=True, database=None, deadline=None, max_examples=25)
@given(st.integers(0, 2**62), st.floats(width=32, allow_nan=False), st.text(min_size=1, max_size=300))
def test_tensorboard_reads_what_we_write(tmp_path_factory, step, value, text):
    folder = tmp_path_factory.mktemp("board")
    link = tensorboard.Link(tensorboard.Finder().find_in_files([f"{folder}/events.out.tfevents.1"]), print)
    link.send(Update((Point(1.7e9, step, {"stallguard/step_seconds": value}),)))
    link.send(Update(verdicts=(Verdict(FREEZE, {}, text),), advice=Advice((), "# <b>x</b>")))
    assert board(folder / "stallguard") == {
        "stallguard/step_seconds": [(step, value)],
        "stallguard/incident_1/text_summary": [(FREEZE.step, "".join(f"    {line}\n" for line in text.splitlines()))],
        "stallguard/speedups/text_summary": [(step, "    # <b>x</b>\n")],
    }


@pytest.mark.parametrize(
    ("folders", "chosen"),
    [
        (["/logs/train", "/logs/validation"], "/logs/train"),
        (["/run", "/run/loss_left", "/run/loss_right"], "/run"),
        (["/trial-1", "/trial-2"], "/trial-2"),
        (["/logs/eval"], "/logs/eval"),
        (["s3://bucket/logs"], None),
        ([], None),
    ],
)
def test_of_several_writers_that_of_the_training_is_chosen(folders, chosen):
    paths = [f"{folder}/events.out.tfevents.{number}.host" for number, folder in enumerate(folders)]
    run = tensorboard.Finder().find_in_files([*paths, "/logs/output.txt"])
    assert (run and bytes.fromhex(run.id).decode()) == chosen


def test_libraries_that_have_changed_give_no_run(monkeypatch):
    monkeypatch.setitem(sys.modules, "mlflow.tracking.fluent", types.SimpleNamespace(_active_run_stack=object()))
    monkeypatch.setattr(threading, "enumerate", lambda: [type("_AsyncWriterThread", (), {})()])
    assert {each.find([types.SimpleNamespace(_run_id="1")], dict) for each in finders()} == {None}


def test_no_abort_waits_for_an_mlflow_server_that_is_down():
    details = {"id": "1", "uri": f"http://me:hunter2@127.0.0.1:{free_port()}", "folder": "/", "variables": {}}
    link = mlflow.Link(Run("mlflow", "1", details), print)
    with pytest.raises(OSError, match=r"^\[Errno 0\] no answer$"):
        link.send(Update(verdicts=(verdict(Cause.NETWORK),)))
    assert link.parting_seconds < 1


def test_a_login_does_not_follow_a_redirect_and_is_in_no_error():
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(302)
            self.send_header("Location", "/elsewhere")
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/first"
        with pytest.raises(web.RefusedError, match="HTTP 302"):
            web.ask(url, "Bearer hunter2")
        with pytest.raises(web.RefusedError, match=r"is malformed$"):
            web.ask(url, "Bearer hunter2\nmore")
        server.shutdown()
    assert asked == ["/first"]


def test_the_tag_joins_those_set_in_wandbs_ui(wandb_server):
    run = WandbRun(
        "", "mine", "", entity="team", project="digits", base_url=wandb_server.url, api_key="7", tags=("old",)
    )
    wandb_server.tags = ["baseline", "keep"]
    add_tag(run), add_tag(run)
    assert wandb_server.variables("UpsertBucket") == [{"id": "mine", "tags": ["baseline", "keep", "stalled"]}]

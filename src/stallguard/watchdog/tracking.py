"""Keeps each of the script's trackers told of the same things."""

import math
import time
from collections.abc import Sequence
from functools import partial

from msgspec.structs import replace

from stallguard import trackers
from stallguard.decide.state import State
from stallguard.model.incident import Incident
from stallguard.model.remedy_text import remedy_text
from stallguard.model.speedups import Speedup
from stallguard.model.status import RankStatus, latest_forecast
from stallguard.model.text import rank_names
from stallguard.model.tracker import Advice, Point, Run, Update, Uploads, Verdict, series_of
from stallguard.outputs.console import forecast_text, rescue_text, where
from stallguard.sensors.written_files import files_being_written
from stallguard.watchdog.process import TrainingProcess
from stallguard.watchdog.stderr import Stderr
from stallguard.watchdog.tracker_feed import Feed
from stallguard.watchdog.workers import Poller, Worker

_FILES_SECONDS = 4.0


class Trackers:
    def __init__(self, trainer: TrainingProcess, stderr: Stderr) -> None:
        self._trainer, self._stderr = trainer, stderr
        self._feeds: dict[str, Feed] = {}  # by tracker; replaced whole, since other threads go through it
        self._point: Point | None = None
        self._finders = trackers.finders()
        self._open_files: Poller[list[str]] = Poller("open files", self._read_open_files, stderr.on_error)
        self._open_runs: dict[str, Run] = {}

    @property
    def any_found(self) -> bool:
        return bool(self._feeds)

    @property
    def uploads(self) -> Uploads | None:
        links = (feed.link for feed in self._feeds.values())
        return next((each.uploads for each in links if each.uploads and not each.run.finished), None)

    def find_runs(self) -> None:
        """A run that has finished is kept until the next begins, since the news of a crash comes after its end."""
        self._open_files.poll(_FILES_SECONDS)
        seen_in_files = filter(None, (each.find_in_files(self._open_files.latest or ()) for each in self._finders))
        self._open_runs = {run.tracker: run for run in (*seen_in_files, *self._trainer.heartbeat.facts().runs)}
        for run in self._open_runs.values():
            if (feed := self._feeds.get(run.tracker)) is None or feed.link.run.id != run.id:
                self._begin(run, feed)

    def follow(self, state: State) -> None:
        status = state.status
        self._point = _point_of(status)
        self._advise(state, exactly=not status.position.in_fit)
        for tracker, feed in self._feeds.items():
            run = self._open_runs.get(tracker) or replace(feed.link.run, finished=True)
            speaks = status.tracker_rank == status.rank or feed.link.charts_every_rank
            charts = speaks and not run.finished and (status.stall is not None or not run.has_series)
            feed.follow(run, self._point if charts else None)

    def tell(self, incident: Incident, known: Sequence[Incident], text: str, stacks: str) -> None:
        others = [each for each in known if each.id != incident.id]
        everything = sorted([*others, incident], key=lambda each: each.number)
        news = Update(
            points=(self._point,) if self._point and incident.open else (),
            verdicts=(Verdict(incident, _fields(incident), text, stacks),),
            incidents=tuple(Verdict(each, _fields(each)) for each in everything),
        )
        for feed in self._feeds.values():
            feed.send_now(news)

    def alert(self, title: str, text: str, *, serious: bool) -> None:
        for feed in self._feeds.values():
            feed.alert(title, text, serious=serious)

    def fail_runs(self) -> None:
        """Blocks, for no longer than the most patient link allows."""
        for feed in self._feeds.values():
            feed.fail()
        self.wait(math.inf)

    def send_the_rest(self, state: State, seconds: float) -> None:
        """Blocks."""
        self._advise(state, exactly=True)
        for feed in self._feeds.values():
            feed.send_now()
        self.wait(seconds)

    def wait(self, seconds: float) -> None:
        """For what is on its way, in all trackers at once."""
        began = time.monotonic()
        for feed in self._feeds.values():
            feed.worker.drain(began + min(seconds, feed.link.parting_seconds) - time.monotonic())

    def _advise(self, state: State, *, exactly: bool) -> None:
        """While a fit lasts its figures waver, so only a list that says something new is sent."""
        if not self._feeds or state.status.tracker_rank != state.status.rank:
            return
        forecast = latest_forecast([state.status, *(each.status for each in state.peers.values())])
        if forecast is None:
            return
        for feed in self._feeds.values():
            if feed.advised != forecast.speedups and (exactly or not say_the_same(feed.advised, forecast.speedups)):
                feed.advise(Advice(forecast.speedups, forecast_text(forecast, state.seen.facts.cwd)))

    def _read_open_files(self) -> list[str]:
        return files_being_written(self._trainer.lifetime.process.pid)

    def _begin(self, run: Run, previous: Feed | None) -> None:
        link = trackers.link_to(run, partial(self._stderr.warn_once, run.tracker))
        if previous is None:
            feed = Feed(link, Worker(link.name, self._stderr.on_error))
        else:
            feed = Feed(link, previous.worker, earlier_point=self._point)
            previous.follow(replace(previous.link.run, finished=True), None)
            previous.close()
            feed.advised = previous.advised  # the last trial's advice is no news for this one
        self._feeds = {**self._feeds, run.tracker: feed}


def say_the_same(earlier: Sequence[Speedup], later: Sequence[Speedup]) -> bool:
    return len(earlier) == len(later) and all(
        (old.stage, old.settings, old.location) == (new.stage, new.settings, new.location)
        and math.isclose(old.times, new.times, rel_tol=0.15)
        for old, new in zip(earlier, later, strict=True)
    )


def _point_of(status: RankStatus) -> Point | None:
    """None before the first steps, and between fits."""
    sample = status.sample
    if sample is None or not (sample.step_seconds or sample.stalled_seconds):
        return None
    return Point(sample.time, sample.step, series_of(sample, 0.0))


def _fields(incident: Incident) -> dict[str, str | int | None]:
    return {
        "cause": incident.cause.value,
        "kind": incident.kind,
        "state": "recovered" if incident.recovered else "open" if incident.open else "ended",
        "summary": incident.summary,
        "where": where(incident.location) if incident.location else "",
        "ranks": rank_names(incident.ranks) if incident.ranks else "",
        "step": incident.step,
        "advice": incident.advice,
        "remedy": remedy_text(incident),
        "rescue": rescue_text(incident.rescue) if incident.rescue else "",
    }

"""One run of one tracker: what it has yet to be sent, and the sending. A tracker that is down holds up only itself."""

import contextlib
import threading
import time

from msgspec.structs import replace

from stallguard.model.speedups import Speedup
from stallguard.model.tracker import Advice, Point, Run, Update
from stallguard.trackers.interface import BaseLink
from stallguard.watchdog.workers import Worker

_MOST_POINTS = 500
_MOST_VERDICTS = 20


class Feed:
    def __init__(self, link: BaseLink, worker: Worker, earlier_point: Point | None = None) -> None:
        """`earlier_point` is the last of the run before this one. It stays the latest until the next is sampled."""
        self.link, self.worker = link, worker
        self._earlier_point = earlier_point
        self._unsent = Update()
        self._gate = threading.Lock()
        self._sent_at = time.monotonic()
        self._charted_at = 0.0
        self.advised: tuple[Speedup, ...] = ()

    def follow(self, run: Run, point: Point | None) -> None:
        """Called at each tick. `point` is the latest, if there is one worth a place on a chart."""
        has_just_finished = run.finished and not self.link.run.finished
        self.link.run = run
        if point and point != self._earlier_point and point.time - self._charted_at >= self.link.point_seconds:
            self._charted_at = point.time
            self._add(Update(points=(point,)))
        if has_just_finished or (self.worker.idle and time.monotonic() - self._sent_at >= self.link.send_seconds):
            self.send_now()

    def advise(self, advice: Advice) -> None:
        self.advised = advice.speedups
        self._add(Update(advice=advice))

    def send_now(self, news: Update = Update()) -> None:  # noqa: B008
        self._add(replace(news, points=tuple(each for each in news.points if each != self._earlier_point)))
        self._sent_at = time.monotonic()
        self.worker.submit(self._send)

    def alert(self, title: str, text: str, *, serious: bool) -> None:
        def send() -> None:
            with contextlib.suppress(OSError):
                self.link.alert(title, text, serious=serious)

        self.worker.submit(send)

    def fail(self) -> None:
        def send() -> None:
            try:
                self.link.fail()
            except OSError:
                self.link.warn(f"{self.link.name} does not answer, so its run is not marked as failed.")

        if not self.link.run.finished:
            self.worker.submit(send)

    def close(self) -> None:
        self.send_now()
        self.worker.submit(self.link.close)

    def _add(self, news: Update) -> None:
        with self._gate:
            self._unsent = joined(self._unsent, news)

    def _send(self) -> None:
        with self._gate:
            update, self._unsent = self._unsent, Update()
        try:
            self.link.send(update)
        except OSError as error:
            with self._gate:
                self._unsent = joined(update, self._unsent)
            if any(each.incident.open and each.incident.kind != "crash" for each in update.verdicts):
                why = error.strerror or type(error).__name__  # its message may quote an address with a password
                self.link.warn(f"{self.link.name} did not take the verdict ({why}). It will be sent again.")


def joined(earlier: Update, later: Update) -> Update:
    """Of each incident only the latest verdict is kept, so a cause that has been corrected is never sent."""
    verdicts = {each.incident.id: each for each in earlier.verdicts}
    for verdict in later.verdicts:
        before = verdicts.pop(verdict.incident.id, verdict)
        verdicts[verdict.incident.id] = replace(verdict, stacks=verdict.stacks or before.stacks)
    return Update(
        (*earlier.points, *later.points)[-_MOST_POINTS:],
        tuple(verdicts.values())[-_MOST_VERDICTS:],
        later.incidents or earlier.incidents,
        later.advice or earlier.advice,
    )

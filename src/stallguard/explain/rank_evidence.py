"""All that a rule may look at when it explains why one rank stands still."""

from dataclasses import dataclass
from functools import cached_property

from stallguard.explain.wait_chain import Actor, follow
from stallguard.model.beat import DeviceMarks
from stallguard.model.capture import Capture
from stallguard.model.incident import Cause, Finding, Location
from stallguard.model.known_frames import user_frame
from stallguard.model.readings import GpuReading
from stallguard.model.stacks import Frame, Thread

_READY_SHARE = 0.8  # not all of the time, since the kernel counts a wait for a core only once it ends


@dataclass(frozen=True)
class RankEvidence:
    capture: Capture
    earlier: Capture | None = None  # the previous capture of the same stall
    seconds_apart: float = 0.0
    phase: str = ""  # as the hooks tell it; empty for a dump
    exiting: bool = False
    world_size: int = 1
    gpu: GpuReading | None = None
    device_marks: DeviceMarks = DeviceMarks()  # noqa: RUF009

    @cached_property
    def wait_chain(self) -> list[Actor]:
        return follow(self.capture)

    @property
    def culprit(self) -> Actor:
        return self.wait_chain[-1]

    @cached_property
    def line(self) -> Frame | None:
        """The culprit's own line or, if it runs library code only, that of whoever waits for it."""
        return next(
            (actor.line for actor in reversed(self.wait_chain) if actor.line),
            user_frame(self.wait_chain[0].thread.stack),
        )

    @cached_property
    def earlier_threads(self) -> dict[tuple[int, int], Thread]:
        processes = self.earlier.processes if self.earlier and self.seconds_apart > 0 else ()
        return {(process.pid, thread.id): thread for process in processes for thread in process.threads}

    def core_share(self, actor: Actor) -> float | None:
        """How much of a core a thread used between the two captures."""
        before = self.earlier_threads.get(actor.key)
        return (actor.thread.cpu_seconds - before.cpu_seconds) / self.seconds_apart if before else None

    def computes(self, actor: Actor) -> bool:
        share, running = self.core_share(actor), bool(actor.thread.running)
        if share is None:
            return running
        return share > 0.5 or (running and share > 0.1) or self.stays_ready(actor)

    def stays_ready(self, actor: Actor) -> bool:
        """It would use all the CPU that it could get, which on a crowded machine may be next to none."""
        before = self.earlier_threads.get(actor.key)
        if not (before and before.running and actor.thread.running):
            return False
        # A thread that only polls is often found waiting for a core too, but it rests in between.
        now = actor.thread
        ready_seconds = now.cpu_seconds - before.cpu_seconds + now.queued_seconds - before.queued_seconds
        return self.wakeups(actor) == 0 or ready_seconds > _READY_SHARE * self.seconds_apart

    def wakeups(self, actor: Actor) -> int | None:
        before = self.earlier_threads.get(actor.key)
        return actor.thread.wakeups - before.wakeups if before else None

    @property
    def cpu_share(self) -> float | None:
        return self.core_share(self.culprit)

    @property
    def spinning(self) -> bool:
        return self.computes(self.culprit)

    def finding(self, cause: Cause, state: str, advice: str, *evidence: str, phase: str = "") -> Finding:
        """`state` says what the culprit is doing, such as "is blocked opening a file"."""
        awaited = [f"waits for {actor.role}, which " for actor in self.wait_chain[1:]]
        return Finding(
            cause, "".join(awaited) + state, advice, tuple(filter(None, evidence)), Location.of(self.line), phase
        )


def place_of(frame: Frame | Location) -> str:
    """A short name for a line, for use inside a sentence."""
    name = frame.file.replace("\\", "/").rpartition("/")[2]
    return f"{name}:{frame.line} in {frame.function}"

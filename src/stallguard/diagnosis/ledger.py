"""The life of a job's incidents: one for each fault, opened, sharpened, recovered or closed."""

from collections.abc import Iterable

from msgspec.structs import replace

from stallguard.diagnosis.conditions import judge_conditions
from stallguard.diagnosis.crashes import judge_crash
from stallguard.diagnosis.freezes import is_excused, judge_freeze
from stallguard.diagnosis.job import JobEvidence
from stallguard.model.incident import Cause, Incident
from stallguard.model.status import Stall

_CLEAR_SECONDS = {"slowdown": 15.0, "backlog": 5.0}
_RESUME_SECONDS = 5.0  # the ranks of a resumed job do not all say so at once
_SAME_CONDITION_SECONDS = 1800.0  # one that comes back within this is the same incident


class Ledger:
    """Times are the caller's monotonic seconds."""

    def __init__(self) -> None:
        self.incidents: dict[int, Incident] = {}
        self.frozen_now = False  # the open freeze is confirmed by the latest evidence
        self._excused_until = 0.0
        self._excused: dict[int, Stall] = {}
        self._began: dict[int, float] = {}
        self._last_seen: dict[int, float] = {}
        self._stalls: dict[int, int] = {}  # rank to stall id, from a freeze until training goes on

    @property
    def freeze(self) -> Incident | None:
        return next((each for each in self.incidents.values() if each.open and each.kind == "freeze"), None)

    def adopt(self, incidents: Iterable[Incident], now: float) -> None:
        """Take over what another rank has concluded, so that nothing is reported twice."""
        for incident in incidents:
            known = self.incidents.get(incident.number)
            if known is None or known.open or incident.open:
                self.incidents[incident.number] = incident
                self._began[incident.number] = now - incident.seconds
                self._last_seen[incident.number] = now

    def update(self, job: JobEvidence, now: float, unix_time: float, *, deaths_settled: bool = True) -> None:
        """`deaths_settled`: the ranks have had time to say how they ended."""
        self._update_freeze(job, now, unix_time)
        self._update_conditions(job, now, unix_time)
        if deaths_settled and not self._explains_the_end() and (crash := judge_crash(job)):
            self._open(crash, now, unix_time)

    def close_all(self) -> None:
        for number, incident in self.incidents.items():
            self.incidents[number] = replace(incident, open=False)

    def _explains_the_end(self) -> bool:
        """A job that dies of a freeze, or is killed because of one, has had one fault and not two."""
        return bool(self._stalls) or any(each.kind == "crash" for each in self.incidents.values())

    def _update_freeze(self, job: JobEvidence, now: float, unix_time: float) -> None:
        verdict, current = None if self._rests_on_an_excuse(job, now) else judge_freeze(job), self.freeze
        stalls = {status.rank: status.stall.id for status in job.ranks if status.stall}
        if current and not self._stalls:
            self._stalls = stalls
        if current:
            watched = [status for status in job.ranks if status.rank in self._stalls]
            unchanged = any(stalls.get(status.rank) == self._stalls[status.rank] for status in watched)
            broke = any(status.failure or (status.ending and status.ending.outcome != "finished") for status in watched)
            if unchanged or (verdict and not watched):
                sharper = verdict and _is_sharper(verdict, current)
                self._revise(verdict if verdict and sharper else current, current, now)
            else:
                self._revise(replace(current, open=False, recovered=not broke), current, now)
                self._stalls = self._stalls if broke else {}
                current = None
        elif not any(status.failure or status.ending for status in job.ranks):
            self._stalls = {}
        if verdict and not current and not any(each.kind == "crash" for each in self.incidents.values()):
            self._open(verdict, now, unix_time)
            self._stalls = stalls
        self.frozen_now = verdict is not None and self.freeze is not None

    def _rests_on_an_excuse(self, job: JobEvidence, now: float) -> bool:
        """What a rank said while the job was suspended or paused counts only once it has said so anew."""
        stalls = {status.rank: status.stall for status in job.ranks if status.stall and not status.ending}
        if is_excused(job):
            self._excused_until = now + _RESUME_SECONDS
        if now < self._excused_until:
            self._excused = stalls
        return any(self._excused.get(rank) == stall for rank, stall in stalls.items())

    def _update_conditions(self, job: JobEvidence, now: float, unix_time: float) -> None:
        found = {(each.kind, each.topic): each for each in judge_conditions(job)}
        training = any(status.position.in_fit and not status.ending for status in job.ranks)
        for known in [each for each in reversed(self.incidents.values()) if each.kind in _CLEAR_SECONDS]:
            absent_for = now - self._last_seen[known.number]
            verdict = found.get((known.kind, known.topic))
            if verdict and (known.open or (verdict.cause == known.cause and absent_for < _SAME_CONDITION_SECONDS)):
                del found[known.kind, known.topic]
                self._last_seen[known.number] = now
                lead = verdict if _is_sharper(verdict, known) else known
                self._revise(replace(lead, open=True, recovered=False), known, now)
            elif known.open and not training and known.kind == "slowdown":
                self.incidents[known.number] = replace(known, open=False)
            elif known.open and absent_for >= _CLEAR_SECONDS[known.kind] and not self.freeze:
                self.incidents[known.number] = replace(known, open=False, recovered=True)
        for verdict in found.values() if not self.freeze else ():
            self._open(verdict, now, unix_time)

    def _open(self, verdict: Incident, now: float, unix_time: float) -> None:
        number = max(self.incidents, default=0) + 1
        self.incidents[number] = replace(verdict, number=number, started_at=unix_time - verdict.seconds)
        self._began[number], self._last_seen[number] = now - verdict.seconds, now

    def _revise(self, verdict: Incident, known: Incident, now: float) -> None:
        self.incidents[known.number] = replace(
            verdict, number=known.number, started_at=known.started_at, seconds=now - self._began[known.number]
        )


def _is_sharper(verdict: Incident, known: Incident) -> bool:
    """A verdict stands unless later evidence names what it could not."""
    if verdict.cause == Cause.UNKNOWN:
        return False
    heard_more = known.partial and not verdict.partial
    more_ranks = verdict.cause == known.cause and set(verdict.ranks) > set(known.ranks)
    vague = known.cause == Cause.UNKNOWN or (
        known.kind == "slowdown" and known.cause == Cause.USER_CODE != verdict.cause
    )
    return vague or heard_more or more_ranks or (verdict.cause == Cause.GPU_FAILED != known.cause)

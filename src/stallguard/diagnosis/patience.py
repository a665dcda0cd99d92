"""Evidence that looks like a freeze only because the ranks do not all see, say and hear things at the same moment."""

import dataclasses
from math import inf

from msgspec.structs import replace

from stallguard.diagnosis.deadlines import extension_bound
from stallguard.diagnosis.freezes import awaiting_a_peer, is_excused
from stallguard.diagnosis.job import JobEvidence
from stallguard.model.status import RankStatus, Stall

_RESUME_SECONDS = 5.0  # the ranks of a resumed job do not all say so at once
_TAKEOVER_SECONDS = 10.0


class Patience:
    """Times are the caller's monotonic seconds."""

    def __init__(self) -> None:
        self.followed_at = -inf  # a follower reads its leader alone
        self._excused_until = -inf
        self._excused: dict[int, Stall] = {}
        self._awaited_at: dict[tuple[int, int], float] = {}  # by rank and stall id

    def is_too_soon(self, job: JobEvidence, now: float) -> bool:
        """What a rank said while the job was suspended or paused counts only once it has said so anew."""
        stalls = {status.rank: status.stall for status in job.ranks if status.stall and not status.ending}
        if is_excused(job):
            self._excused_until = now + _RESUME_SECONDS
        if now < self._excused_until:
            self._excused = stalls
        just_took_over = now - self.followed_at < _TAKEOVER_SECONDS and bool(job.absent)
        return just_took_over or any(self._excused.get(rank) == stall for rank, stall in stalls.items())

    def weighed(self, job: JobEvidence, now: float) -> JobEvidence:
        """Without the last stall of a rank that has finished, and with time for a poller to see its peer's result."""
        under_way = {(status.rank, status.stall.id) for status in job.ranks if status.stall}
        self._awaited_at = {key: at for key, at in self._awaited_at.items() if key in under_way}
        self._awaited_at |= {(status.rank, status.stall.id): now for status in awaiting_a_peer(job) if status.stall}
        goes_on = not all(status.ending for status in job.ranks)

        def weigh(status: RankStatus) -> RankStatus:
            if not (stall := status.stall):
                return status
            if goes_on and status.ending and status.ending.outcome == "finished":
                return replace(status, stall=None)
            since_awaited = now - self._awaited_at.get((status.rank, stall.id), -inf)
            if stall.polling and since_awaited < stall.deadline and stall.seconds < extension_bound(stall.deadline):
                return replace(status, stall=replace(stall, overdue=False))
            return status

        return dataclasses.replace(job, ranks=list(map(weigh, job.ranks)))

"""The JSON that scripts read. These fields are promised; the record's own layout is not this."""

import json

import msgspec

from stallguard.model.incident import Incident
from stallguard.model.job import Job
from stallguard.model.status import RankStatus

FORMAT = 1
_INCIDENT_FIELDS = (
    "number",
    "kind",
    "cause",
    "phase",
    "ranks",
    "location",
    "summary",
    "evidence",
    "advice",
    "recovered",
    "open",
    "step",
    "started_at",
    "seconds",
)


def incident_data(incident: Incident) -> dict[str, object]:
    return {name: msgspec.to_builtins(getattr(incident, name)) for name in _INCIDENT_FIELDS}


def job_data(job: Job) -> dict[str, object]:
    return {
        "format": FORMAT,
        "job": job.name,
        "attempt": job.attempt,
        "outcome": job.outcome,
        "started_at": job.started_at,
        "world_size": job.world_size,
        "incidents": [incident_data(each) for each in job.incidents],
        "ranks": [_rank_data(status, job) for status in job.ranks],
        "seconds_lost": round(job.time.seconds_lost, 2),
        "gpu_hours_lost": round(job.time.gpu_hours_lost, 4),
    }


def as_json(data: object) -> str:
    return json.dumps(data, indent=2)


def _rank_data(status: RankStatus, job: Job) -> dict[str, object]:
    return {
        "rank": status.rank,
        "host": status.host,
        "pid": status.process.pid,
        "phase": status.position.phase,
        "step": status.position.step,
        "epoch": status.position.epoch,
        "exception": status.failure and status.failure.exception,
        "seconds": {activity: round(seconds, 2) for activity, seconds in job.time.ranks.get(status.rank, {}).items()},
    }

"""What each rank tells the others about itself."""

from typing import Literal

from msgspec import Struct

from stallguard.model.incident import Finding, Incident, Location, Outcome
from stallguard.model.readings import Sample
from stallguard.model.stacks import Collective, Stack


class Identity(Struct, frozen=True):
    """A process's place in its job. Every rank derives the same name with no collective."""

    job: str
    rank: int = 0
    world_size: int = 1
    restarts: int = 0  # as the launcher counts them


class Loop(Struct, frozen=True, omit_defaults=True):
    """The passes that a fit makes over its training data, or over its evaluation data."""

    active: bool = False  # a pass is under way, and not known to be past its last batch
    batch: int = 0  # batches begun in the latest pass
    length: int | None = None
    ended: int = 0  # passes
    last_batches: int = 0  # in the last pass that ended


class Position(Struct, frozen=True, omit_defaults=True, gc=False):
    phase: str = "startup"
    step: int = 0
    epoch: int = 0
    fit: int = 0  # fits, evaluations and predictions begun
    in_fit: bool = False
    between_batches: bool = False
    training: Loop = Loop()
    evaluation: Loop = Loop()


class Stall(Struct, frozen=True, omit_defaults=True, gc=False):
    """A rank that has shown no progress for some seconds. That alone is no incident."""

    id: int
    seconds: float
    deadline: float
    finding: Finding
    usual_seconds: float | None = None
    overdue: bool = False  # past its deadline, and past any extension for signs of life
    counts: bool = True  # False outside a fit, where it matters only if a peer waits for it
    life: str = ""  # the current sign of life
    excuse: str = ""  # a debugger, a suspension, or paused()
    polling: bool = False  # perhaps for something that a peer is working on
    stack: Stack = ()
    collectives: tuple[Collective, ...] = ()
    notes: tuple[str, ...] = ()  # evidence that holds whatever the cause, such as the GPU's state


class Pace(Struct, frozen=True, omit_defaults=True):
    """Recent seconds per step, in all and outside anything that can wait for a peer."""

    step_seconds: float
    own_seconds: float
    hot: Location | None = None
    mostly: str = "compute"


class Failure(Struct, frozen=True, omit_defaults=True):
    exception: str  # "Type: message"
    location: Location | None = None
    at: float = 0.0  # the host's monotonic clock: comparable on one host only
    lost_worker: bool = False  # it only follows from a DataLoader worker's death


class Ending(Struct, frozen=True, omit_defaults=True):
    outcome: Outcome
    at: float = 0.0  # the host's monotonic clock
    signal: str = ""
    exit_status: int | None = None
    oom_killed: bool | None = None  # None where no cgroup tells
    memory_left: int | None = None
    location: Location | None = None  # last sampled


class ProcessId(Struct, frozen=True):
    """Names one process for good, though its pid be reused."""

    pid: int = 0
    started: int = 0  # clock ticks after boot
    boot: str = ""  # differs between hosts, boots and pid namespaces


AbortStage = Literal["", "saving", "killing"]


class RankStatus(Struct, frozen=True, omit_defaults=True, gc=False):
    identity: Identity
    format: int
    serial: int = 0  # rises with each write: how peers tell silence without comparing clocks
    host: str = ""
    process: ProcessId = ProcessId()
    watchdog: ProcessId = ProcessId()
    position: Position = Position()
    sample: Sample | None = None
    stall: Stall | None = None
    pace: Pace | None = None
    slowdowns: tuple[Finding, ...] = ()
    backlogs: tuple[Finding, ...] = ()
    failure: Failure | None = None
    ending: Ending | None = None
    leaving: Outcome | None = None  # how it is about to end, should its watchdog not outlive it
    retired: bool = False  # its watchdog has finished
    has_tracker: bool = False
    label: str = ""  # stands for "Rank N" where a dump gives no rank
    # The rest is set by the rank that leads, and `incidents` also by one that has recorded any.
    incidents: tuple[Incident, ...] = ()
    tracker_rank: int | None = None
    abort: AbortStage = ""

    @property
    def rank(self) -> int:
        return self.identity.rank

"""What StallGuard concludes."""

from enum import Enum
from typing import Literal

from msgspec import Struct

from stallguard.model.stacks import Frame, HotStack

Kind = Literal["freeze", "slowdown", "backlog", "crash"]
Outcome = Literal["running", "finished", "failed", "aborted", "killed", "vanished"]


class Cause(str, Enum):
    NETWORK = "network"
    FILE_LOCK = "file_lock"
    DEADLOCK = "deadlock"
    SUBPROCESS = "subprocess"
    BUSY_LOOP = "busy_loop"
    OUTPUT_BLOCKED = "output_blocked"
    WAITING_FOR_INPUT = "waiting_for_input"
    DATA_LOADING = "data_loading"
    CHECKPOINT = "checkpoint"
    LOGGING = "logging"
    USER_CODE = "user_code"
    PROCESS_STOPPED = "process_stopped"
    PROCESS_DIED = "process_died"
    HOST_LOST = "host_lost"
    EXIT_BLOCKED = "exit_blocked"
    UNEVEN_DATA = "uneven_data"
    COLLECTIVE_MISMATCH = "collective_mismatch"
    RENDEZVOUS = "rendezvous"
    RANK_FAILED = "rank_failed"
    STRAGGLER = "straggler"
    ENDLESS_EPOCH = "endless_epoch"
    RECOMPILATION = "recompilation"
    GARBAGE_COLLECTION = "garbage_collection"
    CPU_CONTENTION = "cpu_contention"
    MEMORY_PRESSURE = "memory_pressure"
    GPU_THROTTLED = "gpu_throttled"
    GPU_UNDERUSED = "gpu_underused"
    GPU_FAILED = "gpu_failed"
    UNKNOWN = "unknown"


class Location(Struct, frozen=True):
    file: str
    line: int
    function: str
    code: str = ""

    @classmethod
    def of(cls, frame: Frame | None) -> "Location | None":
        return cls(frame.file, frame.line, frame.function, frame.code) if frame else None


class Finding(Struct, frozen=True, omit_defaults=True, gc=False):
    """What one rank's own evidence says, before the other ranks are heard."""

    cause: Cause
    predicate: str  # completes "Rank 1 ...", with no full stop
    advice: str
    evidence: tuple[str, ...] = ()
    location: Location | None = None
    phase: str = ""  # where the stack knows better than the hooks
    collective: str = ""  # what it waits for its peers in
    routine: bool = False  # that collective is the framework's own, which every step makes
    proven: bool = False  # needs no deadline
    topic: str = ""  # tells lasting conditions apart: one incident each
    profile: tuple[HotStack, ...] = ()


class Incident(Struct, frozen=True):
    """One fault of the whole job."""

    kind: Kind
    cause: Cause
    summary: str
    advice: str
    evidence: tuple[str, ...] = ()
    phase: str = ""
    ranks: tuple[int, ...] = ()  # at fault, never those that merely wait
    location: Location | None = None
    headline: str = ""  # such as "training is frozen. No step for 21 s, at step 100 of epoch 0."
    step: int | None = None
    seconds: float = 0.0  # how long it has lasted
    recovered: bool = False
    open: bool = True  # neither recovered, nor ended with its fit or job
    number: int = 0  # from 1, in the order of the job's incidents
    started_at: float = 0.0  # Unix time
    topic: str = ""
    partial: bool = False  # some ranks were not heard
    profile: tuple[HotStack, ...] = ()

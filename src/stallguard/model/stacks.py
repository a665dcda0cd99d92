"""Stacks, and what the operating system knows about the threads that own them."""

from typing import Literal

from msgspec import Struct

from stallguard.model.facts import ThreadFacts


class Frame(Struct, frozen=True, array_like=True, gc=False):
    file: str
    line: int
    function: str  # bare, with no class in front
    user: bool = False  # the user's own code
    code: str = ""
    blocks: tuple[str, ...] = ()  # headers of the while, for, with and try blocks around it, innermost first
    calls: tuple[
        str, ...
    ] = ()  # names called in the outermost of those loops, or else in the function, and its hand-overs


Stack = tuple[Frame, ...]  # innermost frame first

WaitKind = Literal["open", "read", "write", "socket", "poll", "file_lock", "futex", "sleep", "child", "disk"]


class Wait(Struct, frozen=True, omit_defaults=True):
    """The system call that a thread is blocked in."""

    kind: WaitKind
    descriptor: int | None = None
    target: str = ""  # a path, "pipe:[inode]", or a peer's address
    bytes_moved: int = 0  # over that connection
    seconds_left: float | None = None  # of a sleep, at most
    endless: bool = False  # it has no timeout, and only another thread of the process can end it
    libraries: tuple[str, ...] = ()  # those whose thread it may be, if it has no Python stack
    in_interpreter: bool = False  # on one of Python's own locks, and not inside an extension


class Thread(Struct, frozen=True, omit_defaults=True, gc=False):
    id: int = 0
    name: str = ""
    stack: Stack = ()
    main: bool = False
    daemon: bool | None = None
    running: bool | None = None  # on a core or waiting for one; None when the source cannot tell
    wait: Wait | None = None
    cpu_seconds: float = 0.0
    queued_seconds: float = 0.0  # ready to run, while others had the cores
    wakeups: int = 0
    bytes_read: int = 0
    bytes_written: int = 0  # console output excluded
    handling: str = ""  # the exception that it is in the middle of handling
    lock_file: str = ""  # the lock file that it polls
    sample: int | None = None  # the index that it was asked for, if it stands in a `__getitem__`
    joins: int | None = None  # the thread whose end it waits for
    facts: ThreadFacts | None = None  # None where no sensor answered
    signalled: bool = False  # its stack was had by a signal, which wakes it once
    native: tuple[str, ...] = ()  # its native frames, innermost first, where they were taken


class FileLock(Struct, frozen=True, omit_defaults=True):
    path: str
    exists: bool = True
    holder_pid: int | None = None
    holder_command: str = ""
    age_seconds: float | None = None


class OpenFile(Struct, frozen=True, array_like=True):
    key: int  # a hash of its path
    position: int
    writable: bool


ProcessState = Literal["alive", "stopped", "traced", "dead"]


class Process(Struct, frozen=True, omit_defaults=True, gc=False):
    pid: int = 0
    parent: int | None = None
    command: str = ""
    state: ProcessState = "alive"
    threads: tuple[Thread, ...] = ()
    rank: int | None = None  # where a pasted dump names it, or its environment makes it another rank than ours
    age_seconds: float = 0.0
    related: bool = True  # False for one outside the family: a rank that has yet to start, or a lock's holder
    guarded: bool = False  # has a watchdog of its own
    holds_gil: bool = False  # no other Python thread gets to run
    at_terminal: bool = False
    peers: tuple[str, ...] = ()  # addresses of its open connections
    bytes_on_network: int = 0
    bytes_by_ended: int = 0  # written to files by its threads and children that have ended
    files: tuple[OpenFile, ...] = ()
    locks: tuple[FileLock, ...] = ()  # those it waits for
    reading: tuple[str, ...] = ()  # the data files that it has open, if it is loading a sample


class StackGroup(Struct, frozen=True):
    """Threads that stand at the same place."""

    owners: tuple[str, ...]
    stack: Stack
    idle: bool = False  # a helper thread that waits as it always does


class HotStack(Struct, frozen=True, array_like=True):
    """One row of a sampled profile."""

    samples: int
    stack: Stack


class LoaderProfile(Struct, frozen=True):
    """Repeated samples of whatever prepares the batches."""

    profile: tuple[HotStack, ...]
    workers: int
    cpu_share: float  # of the samples that found it loading, those that found it on a core
    cores: int | None = None  # that the workers' affinities allow, between them

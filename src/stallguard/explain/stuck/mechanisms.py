"""Rules that know how a thread is stuck: a lock, a socket, a child, a pipe, a prompt, a loop."""

import re

from stallguard.explain.rank_evidence import RankEvidence, place_of
from stallguard.explain.wait_chain import (
    Actor,
    children,
    is_helper_process,
    is_worker,
    main_actor,
    other_threads,
    pid_of,
    thread_name,
)
from stallguard.model.incident import Cause, Finding
from stallguard.model.known_frames import (
    NETWORK_CALLS,
    NETWORK_ERROR,
    Mark,
)
from stallguard.model.stacks import FileLock, Process
from stallguard.model.text import duration, listed, shorten

_STREAMS: dict[int | None, str] = {1: "standard output", 2: "standard error"}
_TAKES_FILE_LOCK = re.compile(r"\b(flock|lockf)\(|F_SETLKW")
_TAKES_LOCK = re.compile(r"^with (?P<held>[\w.\[\]]+)(?=\s*[:,]|\s+as\b)|(?P<taken>[\w.\[\]]+)\.acquire\(")
_PRINTS = re.compile(r"^print\(|std(out|err)\.(write|flush)\(")
_PROMPTS = re.compile(r"(?<![\w.])input\(|sys\.stdin\b")
_USES_SOCKET = re.compile(r"\.(recv|recv_into|recvfrom|sendall|connect|accept)\(")
_RUNS_COMMAND = re.compile(r"\bos\.(system|wait\w*|popen)\(")
_MATCHES_PATTERN = re.compile(r"\.(match|search|sub|findall|fullmatch)\(")


def file_lock(rank: RankEvidence) -> Finding | None:
    """It waits for a lock file, in the kernel or by polling."""
    actor = rank.culprit
    polls_by_hand = actor.thread.lock_file and not rank.spinning
    if not (actor.waits_for_file_lock or polls_by_hand or _TAKES_FILE_LOCK.search(actor.own_code)):
        return None
    lock = next(iter(actor.process.locks), FileLock(actor.thread.lock_file or actor.target))
    state = f"waits for the lock file {lock.path}" if lock.path else "waits for a lock file"
    if lock.holder_pid == actor.process.pid:
        advice = (
            "This process holds the lock itself. Look in the stacks for another thread that is inside it. If there is "
            "none, this thread took it before: release it first, or reuse one lock object."
        )
        return rank.finding(Cause.FILE_LOCK, state, advice, f"The same process (pid {lock.holder_pid}) holds it.")
    if lock.holder_pid:
        holder = f"Process {lock.holder_pid} holds it" + (f": {lock.holder_command}" if lock.holder_command else ".")
        advice = f"Let process {lock.holder_pid} finish or end it, or give each job a cache folder of its own."
        return rank.finding(Cause.FILE_LOCK, state, advice, holder)
    age = f"The file is {duration(lock.age_seconds)} old, and " if lock.age_seconds is not None else ""
    return rank.finding(
        Cause.FILE_LOCK,
        state,
        "If no other job or host is using the lock, a killed build or download left it behind: delete the file.",
        age and age + "no process on this host is known to hold it.",
    )


def waiting_for_input(rank: RankEvidence) -> Finding | None:
    """It reads standard input, or a debugger does."""
    actor = rank.culprit
    wait = actor.thread.wait
    debugger = Mark.DEBUGGER in actor.marks
    reads_stdin = wait is not None and wait.kind == "read" and (wait.descriptor == 0 or wait.target == "/dev/tty")
    if not (debugger or reads_stdin or Mark.PROMPT in actor.doing or _PROMPTS.search(actor.own_code)):
        return None
    return rank.finding(
        Cause.WAITING_FOR_INPUT,
        "stands at a debugger's prompt" if debugger else "waits for an answer on standard input",
        "Remove the breakpoint, or set PYTHONBREAKPOINT=0 in batch jobs."
        if debugger
        else "Answer the prompt, or pass the answer as an option. With </dev/null, a prompt fails instead of waiting.",
        "" if actor.process.at_terminal or not rank.phase else "Standard input is not a terminal.",
    )


def output_blocked(rank: RankEvidence) -> Finding | None:
    """It writes to a pipe or terminal that nobody empties."""
    if not _is_blocked_printing(rank):
        return None
    actor, wait = rank.culprit, rank.culprit.thread.wait
    stream = _STREAMS.get(wait.descriptor if wait else None, "its output")
    terminal = actor.target.startswith("/dev/")
    return rank.finding(
        Cause.OUTPUT_BLOCKED,
        f"is blocked writing to {stream}",
        "Press Ctrl-Q in the terminal, or leave tmux's copy mode. For long runs, send the output to a file."
        if terminal
        else "Restart whatever reads the job's output (tee, ssh, a log collector), or send the output to a file.",
        actor.target and f"{stream.capitalize()} is {actor.target}, which takes no more.",
    )


def _is_blocked_printing(rank: RankEvidence) -> bool:
    actor, wait = rank.culprit, rank.culprit.thread.wait
    prints = Mark.CONSOLE in actor.doing or bool(_PRINTS.search(actor.own_code))
    if wait is None:
        return prints and not rank.spinning
    if wait.kind != "write":
        return False
    is_nobodys_pipe = wait.target.startswith("pipe:") and not actor.doing and not _children(rank)
    return prints or wait.descriptor in _STREAMS or is_nobodys_pipe


def network(rank: RankEvidence) -> Finding | None:
    """It waits on a socket, or keeps retrying one."""
    actor = rank.culprit
    error = actor.thread.handling
    retries = _retries_request(rank)
    on_socket = actor.waits_on_socket
    if actor.waits_in in ("", "poll") and not rank.spinning:
        on_socket = on_socket or bool(_USES_SOCKET.search(actor.own_code))
    if retries:
        return rank.finding(
            Cause.NETWORK,
            "keeps retrying a request that fails",
            "Check the address, and that this host can reach it. Limit the number of retries.",
            error and f"The last error was {error}",
        )
    if not on_socket:
        return None
    peer = actor.target if actor.waits_in == "socket" else ""
    peers = actor.process.peers
    return rank.finding(
        Cause.NETWORK,
        f"waits for an answer from {peer}" if peer else "waits for an answer from the network",
        "Check that the server answers from this host (proxy, firewall, DNS), and give the call a timeout. "
        "Download weights and data before the job starts.",
        f"The process has connections to {listed(peers)}." if peers and not peer else "",
    )


def _retries_request(rank: RankEvidence) -> bool:
    actor = rank.culprit
    if Mark.RETRY in actor.doing and Mark.NETWORK in actor.marks:
        return True
    if error := actor.thread.handling:
        return bool(NETWORK_ERROR.match(error))
    # A server that answers each try with an error raises nothing.
    polls = actor.waits_in == "sleep" and bool(rank.wakeups(actor))
    in_loops = [frame for frame in actor.stack if frame.user][:2]
    return (polls or is_retry_loop(actor)) and any(NETWORK_CALLS.intersection(frame.calls) for frame in in_loops)


def process_pool(rank: RankEvidence) -> Finding | None:
    """It waits for a pool of processes, which may never answer."""
    actor = rank.culprit
    pool = [each for each in map(main_actor, _children(rank)) if Mark.POOL_PROCESS in each.marks]
    on_pool = Mark.PROCESS_POOL in actor.doing and not _has_thread_pool(actor)
    if not (on_pool or (Mark.FUTURE in actor.doing and pool)):
        return None
    idle = bool(pool) and not any(each.thread.running for each in pool)
    return rank.finding(
        Cause.SUBPROCESS,
        "waits for a process pool that has lost a task" if idle else "waits for a process pool",
        "multiprocessing.Pool waits for ever if a worker dies in mid-task, as when memory runs out. "
        "Use concurrent.futures.ProcessPoolExecutor, which raises instead, or pass a timeout to get().",
        f"All {len(pool)} of the pool's workers are idle, yet a result is still owed." if idle else "",
    )


def child_process(rank: RankEvidence) -> Finding | None:
    """It waits for another program."""
    actor = rank.culprit
    spawned = _children(rank)
    on_pipe = actor.waits_in in ("read", "write") and actor.target.startswith("pipe:") and bool(spawned)
    if not (on_pipe or actor.waits_for_child_to_end or _RUNS_COMMAND.search(actor.own_code)):
        return None
    child = max(spawned, key=lambda each: each.pid, default=None)
    family = [child, *children(rank.capture, child)] if child else []
    full = any(main_actor(each).waits_in == "write" for each in family)
    return rank.finding(
        Cause.SUBPROCESS,
        f"waits for a child process{pid_of(child)}: {shorten(child.command, 200)}"
        if child
        else "waits for a child process",
        "The child's output pipe is full. Read it with communicate() or subprocess.run(), not wait()."
        if full
        else "Run the command by hand to see what it waits for. Pass it a timeout and stdin=subprocess.DEVNULL.",
        *map(_describe_child, family[:3]),
    )


def thread_lock(rank: RankEvidence) -> Finding | None:
    """It waits for a lock that is never released."""
    actor = rank.culprit
    if not _takes_a_lock(actor) or actor.waits_in not in ("", "futex") or rank.spinning:
        return None
    name = _lock_taken_by(actor.line.code) if actor.line else ""
    state = f"waits for the lock {name}" if name else "waits for a lock"
    holders = _holders(name, [*other_threads(actor)])
    if name and _is_inside(name, actor):
        advice = "Take the lock once, or make it a threading.RLock."
        return rank.finding(Cause.DEADLOCK, state, advice, f"The same thread is already inside `with {name}`.")
    if actor.was_forked and not holders:
        parent = rank.wait_chain[0]
        return rank.finding(
            Cause.DEADLOCK,
            state,
            "A lock that is held at a fork stays locked for ever in the child. Start workers with "
            "multiprocessing_context='spawn', or make the lock anew in worker_init_fn.",
            "This process was forked, and no thread in it holds the lock.",
            *(f"In the parent, {holder}" for holder in _holders(name, [parent, *other_threads(parent)])),
        )
    return rank.finding(
        Cause.DEADLOCK,
        state,
        "Find the thread that holds it in the stacks. Take locks in one order everywhere, and use `with`, so "
        "that an exception releases them.",
        *(holder[0].upper() + holder[1:] for holder in holders),
    )


def _takes_a_lock(actor: Actor) -> bool:
    in_library = Mark.THREAD_LOCK in actor.doing and not actor.doing & {Mark.QUEUE, Mark.WAITS_FOR_WORKER}
    return in_library or bool(_lock_taken_by(actor.own_code))


def _lock_taken_by(code: str) -> str:
    found = _TAKES_LOCK.search(code)
    return (found["held"] or found["taken"]) if found else ""


def busy_loop(rank: RankEvidence) -> Finding | None:
    """It spins in the user's code, or in the standard library on its behalf."""
    actor = rank.culprit
    if not (rank.spinning and actor.in_users_code):
        return None
    pattern = actor.in_pattern_match or _MATCHES_PATTERN.search(actor.own_code)
    return rank.finding(
        Cause.BUSY_LOOP,
        "is spinning in a regular expression" if pattern else "is spinning without getting anywhere",
        "Nested repeats such as (a+)+ can take exponential time. Rewrite the pattern, or limit the input's length."
        if pattern
        else "Check the condition that should end this loop, and limit its attempts.",
        _use_of_core(rank),
        "It holds the GIL, so no other Python thread can run." if actor.process.holds_gil else "",
        retry_note(actor),
    )


def _use_of_core(rank: RankEvidence) -> str:
    if (share := rank.cpu_share) is None:
        return "It was running when the dump was taken."
    if share < 0.5 and rank.stays_ready(rank.culprit):
        return f"It is always ready to run, and gets {share:.0%} of a crowded core."
    return f"It uses {min(share, 1):.0%} of a core."


def is_retry_loop(actor: Actor) -> bool:
    if actor.thread.handling and actor.thread.facts and actor.thread.facts.errors_raised > 1:
        return True
    blocks = [block.split()[0].rstrip(":") for block in (actor.line.blocks if actor.line else ())]
    return "while" in blocks and bool({"try", "except"}.intersection(blocks[: blocks.index("while")]))


def retry_note(actor: Actor) -> str:
    if actor.thread.handling:
        return f"It is handling an error, as a retry loop would: {actor.thread.handling}"
    return "The line is in a loop that catches errors and tries again." if is_retry_loop(actor) else ""


def _children(rank: RankEvidence) -> list[Process]:
    spawned = children(rank.capture, rank.culprit.process)
    return [each for each in spawned if not (is_helper_process(each) or is_worker(each) or each.guarded)]


def _has_thread_pool(actor: Actor) -> bool:
    return any(Mark.POOL_PROCESS in other.marks for other in other_threads(actor))


def _describe_child(process: Process) -> str:
    actor = main_actor(process)
    state = {
        "write": "is blocked writing to a pipe that nobody reads",
        "read": f"is blocked reading {actor.target or 'its input'}",
        "socket": f"waits for {actor.target or 'the network'}",
        "child": "waits for a child of its own",
        "sleep": "sleeps",
        "file_lock": "waits for a lock file",
    }.get(actor.waits_in, "is running" if actor.thread.running else "waits")
    line = f", at {place_of(actor.line)}" if actor.line else ""
    name = shorten(process.command, 60)
    return f"Process {process.pid} ({name}) {state if process.state == 'alive' else 'is ' + process.state}{line}."


def _is_header_for(name: str, block: str) -> bool:
    """Whether a `with` header takes this lock. Two methods may reach one lock through different objects."""
    last = re.escape(name.rpartition(".")[2])
    return bool(re.match(rf"with\b.*\b{last}\b(?!\.)", block))


def _is_inside(name: str, actor: Actor) -> bool:
    return any(_is_header_for(name, block) for frame in actor.stack for block in frame.blocks)


def _holders(name: str, threads: list[Actor]) -> list[str]:
    found = []
    for other in threads if name else ():
        if other.line and _is_inside(name, other):
            wanted = _lock_taken_by(other.own_code)
            waits = f", where it waits for the lock {wanted}" if wanted else ""
            found.append(f"{thread_name(other.thread)} is inside `with {name}`, at {place_of(other.line)}{waits}.")
    return found[:3]

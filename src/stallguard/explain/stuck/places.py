"""Rules for when the mechanism is ordinary (a file, a sleep, a queue) and the place says more."""

from msgspec.structs import replace

from stallguard.explain.rank_evidence import RankEvidence, place_of
from stallguard.explain.stuck.mechanisms import retry_note
from stallguard.explain.wait_chain import (
    Actor,
    other_threads,
    pid_of,
)
from stallguard.model.incident import Cause, Finding
from stallguard.model.known_frames import Mark, below_user, is_standard_library, outermost, package_of

_STORAGE_ADVICE = "Check that the storage behind this path answers."


def tracker(rank: RankEvidence) -> Finding | None:
    """Anything inside a tracker's code is logging, whatever it waits on."""
    stack = rank.culprit.stack
    frame = outermost(stack, Mark.TRACKER)
    if frame is None or Mark.COLLECTIVE in rank.culprit.doing:
        return None
    in_wandb = any(package_of(each) == "wandb" for each in stack)
    call = outermost(stack, Mark.TRACKER_LIFECYCLE) or frame
    capture = rank.capture
    stopped = [each for each in capture.processes if "wandb-core" in each.command and each.state != "alive"]
    evidence = [f"W&B's service process wandb-core{pid_of(each)} is {each.state}." for each in stopped]
    if in_wandb and capture.tracker_log:
        evidence += [f"W&B's own log is {capture.tracker_log}", *capture.tracker_log_lines]
    elif rank.culprit.target:
        evidence.append(f"It waits on {rank.culprit.target}.")
    return rank.finding(
        Cause.LOGGING,
        f"is blocked in {'W&B' if in_wandb else 'its logger'}, in {call.function}()",
        "Check W&B's status and this host's route to it. To train regardless, set WANDB_MODE=offline and run "
        "`wandb sync` later."
        if in_wandb
        else "Check the server or storage that the logger writes to. Give it a timeout, or log to a local folder.",
        *evidence,
        phase="logging",
    )


def place(rank: RankEvidence) -> Finding | None:
    """It waits in the input pipeline, in a checkpoint, in a log handler or in the user's own code."""
    actor = rank.culprit
    state, advice = _ordinary_wait(rank)
    seen = frozenset().union(*(each.marks for each in rank.wait_chain))
    evidence = [retry_note(actor), *_other_user_threads(actor)]
    phase = "" if Mark.TRAINING in seen else rank.phase  # a framework's frames know better than its last hook
    if Mark.LOG_HANDLER in actor.marks:
        advice = "Check where this log handler writes to, or put it behind a QueueHandler."
        return rank.finding(Cause.LOGGING, f"{state} in a log handler", advice, *evidence, phase="logging")
    if Mark.CHECKPOINT in seen or (phase == "checkpoint" and Mark.DATA not in seen):
        advice = "Check that the storage behind the checkpoint folder answers and has room, or save to a local disk."
        return rank.finding(
            Cause.CHECKPOINT, f"{state} while saving a checkpoint", advice, *evidence, phase="checkpoint"
        )
    if seen & {Mark.DATA, Mark.FEEDER} or phase == "data":
        where = "" if rank.wait_chain[1:] else " while loading data"
        return rank.finding(Cause.DATA_LOADING, state + where, advice, *evidence, phase="data")
    if not actor.in_users_code or rank.spinning:
        return None
    if actor.process is not rank.wait_chain[0].process:
        return rank.finding(Cause.SUBPROCESS, state, advice, *evidence)
    return rank.finding(Cause.USER_CODE, f"{state} in your own code", advice, *evidence)


def unknown(rank: RankEvidence) -> Finding:
    """Say so, and list what to check."""
    actor = rank.culprit
    if Mark.COMPILED_STEP in actor.doing:
        return rank.finding(
            Cause.UNKNOWN,
            "is inside a compiled TensorFlow step, where Python's stack cannot tell what it waits for",
            "Check the likely causes. (1) Uneven shards: one worker ran out of data and the rest wait in an "
            "all-reduce; count each worker's batches, and set steps_per_epoch. (2) A dead or stuck peer: dump every "
            "worker. (3) A starved tf.data pipeline: iterate over the dataset alone. (4) A hung GPU: "
            "look for Xid in dmesg.",
        )
    if not actor.stack:
        advice = "Run `stallguard doctor` to see why no stack could be taken."
        return rank.finding(Cause.UNKNOWN, "shows no stack, so the cause is unknown", advice)
    if actor.stack[0].function == "<hidden>":
        advice = "Unfold the hidden frames in the notebook, and paste the traceback again."
        return rank.finding(Cause.UNKNOWN, "stands in frames that this text does not show", advice)
    library = next((package_of(frame) for frame in actor.stack if not is_standard_library(frame)), "")
    inside = f"inside {library}" if library and not library.startswith("<") else "inside native code"
    if rank.gpu:
        advice = (
            "It may be waiting for a GPU kernel. Look for Xid in dmesg, and run once with CUDA_LAUNCH_BLOCKING=1, "
            "which makes the stack name the kernel's own line."
        )
    else:
        advice = (
            "Read the stacks, and take native ones with `py-spy dump --native --pid PID`. Check the storage and dmesg."
        )
    doing = "is compiling" if Mark.COMPILER in actor.marks else "is busy" if rank.spinning else "stands still"
    return rank.finding(
        Cause.UNKNOWN,
        f"{doing} {inside}; the cause is unknown",
        advice,
        f"The innermost call is {place_of(actor.stack[0])}.",
    )


def with_stack_evidence(finding: Finding, rank: RankEvidence) -> Finding:
    """Add what the stacks themselves show, so that no verdict comes without evidence."""
    actor = rank.culprit
    evidence = list(finding.evidence)
    if not evidence and actor.stack:
        share = rank.cpu_share
        calls = below_user(actor.stack)
        innermost = f"Its innermost call is {place_of(calls[0])}" if calls else "The line is the innermost Python call"
        is_idle = share is not None and share < 0.05 and not rank.spinning
        evidence.append(innermost + (", and it uses no CPU." if is_idle else "."))
    return replace(finding, evidence=(*evidence, *rank.capture.gaps))


def _ordinary_wait(rank: RankEvidence) -> tuple[str, str]:
    actor = rank.culprit
    path = actor.target or "a file"
    if actor.waits_in in ("open", "read", "write", "disk"):
        verb = {"open": "opening", "read": "reading", "write": "writing", "disk": "in the kernel, on"}[actor.waits_in]
        return f"is blocked {verb} {path}", _STORAGE_ADVICE
    if Mark.QUEUE in actor.doing:
        putting = outermost(below_user(actor.stack), Mark.QUEUE)
        if putting and putting.function != "get":
            return (
                "waits on a queue that nobody empties",
                "Check that the queue's consumer is alive, and wait with a timeout.",
            )
        return "waits on an empty queue", "Check that the queue's producer is alive, and pass get() a timeout."
    if actor.doing & {Mark.EVENT, Mark.JOIN, Mark.FUTURE}:
        return "waits for another thread", "Check that the thread it waits for is alive, and wait with a timeout."
    if actor.waits_in == "sleep" or "sleep(" in actor.own_code or (actor.moves and not rank.spinning):
        if _goes_round(rank):
            return "sleeps in an endless loop", "Check what the loop waits for, and limit its attempts."
        return "sleeps", "Shorten the sleep. If the pause is meant, wrap it in guard.paused() or raise timeout."
    if Mark.EVENT_LOOP in actor.doing and not rank.spinning:
        advice = "Look for a task that has died, and for an await with no timeout. asyncio.all_tasks() lists the tasks."
        return "has an event loop whose tasks all wait", advice
    if rank.spinning:
        return "computes without end", "Check this call's input, and what should end its loop."
    return "is blocked", "Check what this line waits for (a file, a mount, a queue), and give it a timeout."


def _other_user_threads(actor: Actor) -> list[str]:
    if not actor.doing & {Mark.QUEUE, Mark.EVENT, Mark.JOIN}:
        return []
    others = [each for each in other_threads(actor) if each.line and Mark.TRAINING not in each.marks]
    if not others and len(actor.process.threads) > 1:
        return ["No other thread in the process is running your code."]
    return [f"The {each.role} stands at {place_of(each.line)}." for each in others[:3] if each.line]


def _goes_round(rank: RankEvidence) -> bool:
    """A pasted dump shows no wake-ups, so there the source tells."""
    actor = rank.culprit
    in_while = [block.startswith("while") for block in (actor.line.blocks if actor.line else ())]
    return bool(actor.moves or rank.wakeups(actor) or (any(in_while) and (in_while[0] or retry_note(actor))))

"""Why one rank stands still, from its own stacks. A live job and a pasted dump share these rules."""

from collections.abc import Callable

from msgspec.structs import replace

from stallguard.diagnosis import gpu, mechanisms, places
from stallguard.diagnosis.libraries import Mark, below_user, outermost
from stallguard.diagnosis.scene import Scene
from stallguard.model.incident import Cause, Finding, Location

RENDEZVOUS = "the rendezvous"
GRADIENTS = "the gradient all-reduce"
COMPILED_STEP = "a compiled step"


def stopped(scene: Scene) -> Finding | None:
    """The process at the end of the trail is stopped or dead."""
    process = scene.culprit.process
    if process.state == "dead":
        finding = scene.finding(
            Cause.PROCESS_DIED,
            "has died",
            "Look in dmesg for the out-of-memory killer or a segmentation fault, and try num_workers=0.",
            f"Process {process.pid} has exited, and nothing has taken its place.",
        )
    elif process.state == "stopped":
        finding = scene.finding(
            Cause.PROCESS_STOPPED,
            "is stopped by a signal",
            f"Resume it with `kill -CONT {process.pid}`, and find out who sent SIGSTOP: a scheduler, a "
            "profiler or a person.",
            f"Process {process.pid} is in state T.",
        )
    else:
        return None
    return replace(finding, proven=True)


def gpu_failed(scene: Scene) -> Finding | None:
    finding = gpu.failed(scene.gpu) if scene.gpu and len(scene.trail) == 1 else None
    return finding and replace(finding, location=Location.of(scene.line), topic="")


def rendezvous(scene: Scene) -> Finding | None:
    if Mark.RENDEZVOUS not in scene.culprit.doing:
        return None
    finding = scene.finding(
        Cause.RENDEZVOUS,
        "waits at the rendezvous for ranks that have not come",
        "Check that every node was started with the same MASTER_ADDR, MASTER_PORT and world size, and that the port "
        "is open. Under SLURM, start the script with srun, one task for each device.",
        phase="startup",
    )
    return replace(finding, collective=RENDEZVOUS)


def collective(scene: Scene) -> Finding | None:
    """It waits for its peers, by its stack or by the flight recorder."""
    actor = scene.culprit
    call = outermost(below_user(actor.stack), Mark.COLLECTIVE)
    pending = next((entry for entry in scene.capture.collectives if not entry.done), None)
    if call:
        name = call.function.strip("_")
        routine = actor.line is None or outermost(below_user(actor.stack), Mark.TRAINING) is not None
    elif scene.world_size > 1 and Mark.COMPILED_STEP in actor.doing:
        name, routine = COMPILED_STEP, True
    elif scene.world_size > 1 and Mark.MAY_WAIT_FOR_PEERS in actor.doing and (pending or not scene.capture.collectives):
        name, routine = pending.operation if pending and pending.operation != "all_reduce" else GRADIENTS, True
    elif pending and len(scene.trail) == 1 and actor.waits_in in ("", "futex") and Mark.DATA not in actor.marks:
        # NCCL returns at once, and the thread blocks at whichever later line needs the GPU.
        if actor.doing & {Mark.QUEUE, Mark.EVENT, Mark.FUTURE, Mark.JOIN} or (scene.spinning and not scene.gpu):
            return None
        name, routine = pending.operation, not actor.own_code
    else:
        return None
    finding = scene.finding(
        Cause.UNKNOWN,
        f"waits for its peers in {name}",
        "The fault lies with a rank that is not waiting here, or with the network. Take a dump of every rank and "
        "compare them. Likely causes are uneven shards, and a collective that only some ranks call.",
    )
    return replace(finding, collective=name, routine=routine)


RULES: tuple[Callable[[Scene], Finding | None], ...] = (
    stopped,
    gpu_failed,
    places.tracker,
    rendezvous,
    places.exit_blocked,
    mechanisms.file_lock,
    mechanisms.waiting_for_input,
    mechanisms.output_blocked,
    mechanisms.thread_lock,
    collective,
    places.lost_batch,
    mechanisms.network,
    mechanisms.child_process,
    mechanisms.busy_loop,
    places.place,
)


def diagnose(scene: Scene) -> Finding:
    """The first rule that fits."""
    finding = next(filter(None, (rule(scene) for rule in RULES)), None) or places.unknown(scene)
    if not finding.phase and scene.culprit.marks & {Mark.DATA, Mark.FEEDER}:
        finding = replace(finding, phase="data")
    return places.with_stack_evidence(finding, scene)

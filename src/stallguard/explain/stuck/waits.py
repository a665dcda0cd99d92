"""What a rank waits on: nothing, its peers, or the device. Python only queues work, so its line is only a clue."""

from msgspec.structs import replace

from stallguard.explain.gpu import is_computing
from stallguard.explain.rank_evidence import RankEvidence, place_of
from stallguard.explain.wait_chain import Actor, native_threads
from stallguard.model.collectives import Collective
from stallguard.model.incident import Cause, Finding, PeerWait, WaitsOn
from stallguard.model.known_frames import (
    AUTOGRAD_THREADS,
    COMPUTE_THREADS,
    DEVICE_FRAME,
    PYTHON_WAITS,
    Mark,
    below_user,
    marks,
    outermost,
)
from stallguard.model.text import counted

_WAITS_ON_HOST = PYTHON_WAITS | {Mark.THREAD_LOCK, Mark.WAITS_FOR_WORKER}
_BUSY_PERCENT = 90


def rendezvous(rank: RankEvidence) -> Finding | None:
    if Mark.RENDEZVOUS not in rank.culprit.doing:
        return None
    finding = rank.finding(
        Cause.RENDEZVOUS,
        "waits at the rendezvous for ranks that have not come",
        "Check that every node was started with the same MASTER_ADDR, MASTER_PORT and world size, and that the port "
        "is open. Under SLURM, start the script with srun, one task for each device.",
        phase="startup",
    )
    return replace(finding, waits_on=WaitsOn.PEERS, peer_wait=PeerWait("rendezvous", "the rendezvous"))


def peers(rank: RankEvidence) -> Finding | None:
    if (wait := _peer_wait(rank)) is None:
        return None
    finding = rank.finding(
        Cause.UNKNOWN,
        f"waits for its peers in {wait.call}",
        "The fault lies with a rank that is not waiting here, or with the network. Take a dump of every rank and "
        "compare them. Likely causes are uneven shards, and a collective that only some ranks call.",
    )
    return replace(finding, waits_on=WaitsOn.PEERS, peer_wait=wait)


def device(rank: RankEvidence) -> Finding | None:
    """It waits for queued work, whichever line it stands on. A collective among that work makes it a wait for peers."""
    if not (sign := device_wait(rank)):
        return None
    if finding := peers(rank):
        return finding
    pending = rank.device_marks.pending
    finding = rank.finding(
        Cause.DEVICE_HANG,
        "waits for work on its device that does not finish",
        "The work was queued at or before this line. Run once with CUDA_LAUNCH_BLOCKING=1, or under "
        "jax.disable_jit(), and the stack names the call itself. Look for a loop on the device that never ends or a "
        "custom kernel, and for Xid in dmesg.",
        sign,
        f"Python only waits at {place_of(rank.culprit.stack[0])}, which is not at fault." if rank.culprit.stack else "",
        f"The device has yet to reach {counted(pending, 'mark')} that StallGuard's hooks queued." if pending else "",
        phase="step" if rank.phase in ("data", "epoch_end", "checkpoint") else "",
    )
    return replace(finding, waits_on=WaitsOn.DEVICE)


def device_wait(rank: RankEvidence) -> str:
    """What shows that the training thread waits for its device, or "" if nothing does. Best evidence first."""
    actor = rank.culprit
    if not _may_wait_for_device(rank):
        return ""
    if call := next((frame for frame in reversed(actor.thread.native) if DEVICE_FRAME.search(frame)), None):
        return "" if Mark.COMPILER in actor.marks else f"Its native stack stands in {call}."
    if _in_a_device_call(actor):
        return "That call waits for the device."
    if actor.marks & {Mark.COMPILER, Mark.IMPORT}:
        return ""
    if _spins_without_gil(rank) and (_gpu_is_busy(rank) or rank.device_marks.pending or _has_queued_collective(rank)):
        return "It spins in one native call without the GIL, as a wait for CUDA does."
    if _sleeps_in_xla(rank) and (native_helpers(rank) or _gpu_is_busy(rank)):
        return "It sleeps in native code while the device is busy."
    return ""


def _may_wait_for_device(rank: RankEvidence) -> bool:
    actor = rank.culprit
    if actor.process is not rank.capture.processes[0] or actor.moves or actor.doing & _WAITS_ON_HOST:
        return False
    return actor.waits_in in ("", "futex", "poll") or _in_a_device_call(actor)


def _in_a_device_call(actor: Actor) -> bool:
    return Mark.DEVICE_WAIT in marks(actor.stack[:1])


def _gpu_is_busy(rank: RankEvidence) -> bool:
    return rank.gpu is not None and (rank.gpu.busy_percent or 0) >= _BUSY_PERCENT


def _spins_without_gil(rank: RankEvidence) -> bool:
    """In a backward pass it is autograd's threads that wait for the device."""
    threads = [rank.culprit]
    if Mark.BACKWARD in rank.culprit.doing:
        threads += [each for each in native_helpers(rank) if each.thread.name.startswith(AUTOGRAD_THREADS)]
    spins = any(rank.computes(each) and rank.wakeups(each) == 0 for each in threads)
    return spins and not rank.culprit.process.holds_gil


def _sleeps_in_xla(rank: RankEvidence) -> bool:
    """XLA's waits and Python's locks are the same system call, so a line that takes a lock is left out."""
    actor = rank.culprit
    if "xla" not in rank.capture.runtimes or actor.waits_in != "futex":
        return False
    takes_lock = actor.own_code.startswith("with ") or ".acquire(" in actor.own_code
    return Mark.COMPILED_STEP in actor.doing or (bool(actor.own_code) and not takes_lock)


def device_computes(rank: RankEvidence) -> str:
    """What shows that the device may be at arithmetic. A kernel that only waits is busy too, but moves no memory."""
    if rank.gpu:
        return f"GPU {rank.gpu.index} is computing" if is_computing(rank.gpu) else ""
    has_marks = rank.device_marks.done or rank.device_marks.pending  # these show any vendor's device
    if "cuda" in rank.capture.runtimes or has_marks:
        return "NVML does not tell whether the GPU is computing"
    busy = any(each.thread.name.startswith(COMPUTE_THREADS) for each in native_helpers(rank))
    return "the device's threads are computing" if busy else ""


def native_helpers(rank: RankEvidence, actor: Actor | None = None) -> list[Actor]:
    """Threads with no Python stack that are computing, as those to which a native call hands its work."""
    process = (actor or rank.culprit).process
    helpers = (Actor(process, each) for each in native_threads(process))
    return [each for each in helpers if (rank.core_share(each) or 0) > 0.1 or rank.stays_ready(each)]


def _has_queued_collective(rank: RankEvidence) -> bool:
    return any(entry.on_device and not entry.done for entry in rank.capture.collectives)


def _peer_wait(rank: RankEvidence) -> PeerWait | None:
    actor = rank.culprit
    calls = below_user(actor.stack)
    pending = next((entry for entry in rank.capture.collectives if not entry.done), None)
    queued = pending.on_device if pending else "cuda" in rank.capture.runtimes
    if pending and pending.on_device and device_wait(rank):
        return PeerWait("collective", pending.operation, routine=pending.caller is None, queued=True)
    if call := outermost(calls, Mark.COLLECTIVE):
        routine = actor.line is None or outermost(calls, Mark.TRAINING) is not None
        return PeerWait("collective", call.function.strip("_"), routine, queued)
    if rank.world_size == 1 or actor.moves:
        return None
    return _hidden_peer_wait(rank, pending, queued=queued)


def _hidden_peer_wait(rank: RankEvidence, pending: Collective | None, *, queued: bool) -> PeerWait | None:
    """No frame names a collective, but the call in which the thread stands may hold one."""
    actor, recorded = rank.culprit, rank.capture.recorder == "on"
    if Mark.COMPILED_STEP in actor.doing:
        return PeerWait("compiled_step", "a compiled step", routine=True)
    if Mark.MAY_WAIT_FOR_PEERS in actor.doing and (pending or not (recorded or rank.spinning)):
        if pending and pending.operation != "all_reduce":
            return PeerWait("collective", pending.operation, routine=True, queued=queued)
        return PeerWait("backward", "the gradient all-reduce", routine=True, queued=queued)
    if not recorded and device_wait(rank):
        return PeerWait("backward", "work on its device that may be a collective", routine=True, queued=True)
    # A collective that was started with async_op is waited for in native code.
    if pending and _sleeps_in_native_code(rank):
        return PeerWait("collective", pending.operation, routine=not actor.own_code, queued=queued)
    return None


def _sleeps_in_native_code(rank: RankEvidence) -> bool:
    actor = rank.culprit
    if len(rank.wait_chain) > 1 or Mark.DATA in actor.marks or actor.doing & _WAITS_ON_HOST:
        return False
    return actor.waits_in in ("", "futex") and not rank.spinning

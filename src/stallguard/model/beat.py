"""What the training process shows its watchdog through shared memory."""

from msgspec import Struct

from stallguard.model.options import Options
from stallguard.model.stacks import Stack
from stallguard.model.status import Failure, Identity, Position
from stallguard.model.tracker import WandbRun


class Beat(Struct, frozen=True):
    """The heartbeat at one moment. Times are the host's monotonic clock."""

    count: int
    context: int
    since: float
    position: Position
    phases: dict[int, str]  # each context's phase
    seconds: tuple[float, ...]  # spent in each context, over the visits that have ended
    visits: tuple[int, ...]
    steps: int = 0  # training batches begun, over all fits
    model: int = 0  # changes when a fit of another model begins
    thread: int = 0  # the training thread's native id
    concurrent: bool = False  # fits run in several threads
    infinite: bool = False  # the framework knows that the data of this pass never ends


class Facts(Struct):
    """What changes seldom. It holds secrets, so it is never recorded."""

    options: Options
    identity: Identity
    pid: int
    command: str = ""
    cwd: str = ""
    announce: bool = True
    interactive: bool = False  # a notebook or a prompt
    notebook: bool = False
    hosted: bool = False  # an actor or a kernel, which is killed when it is no longer needed
    own_folders: tuple[str, ...] = ()
    custom_phases: tuple[str, ...] = ()
    failure: Failure | None = None  # of the latest fit
    uncaught: bool = False
    exiting: bool = False  # the script has ended
    leaving: bool = False  # our exit handler has run
    gpu_uuid: str = ""
    wandb: WandbRun | None = None
    folder: str = ""  # of the record, for a watchdog that is started again


class StackSample(Struct, frozen=True, array_like=True):
    """The training thread's stack, as it stood for some samples of the last second."""

    context: int
    stack: Stack
    count: int
    seconds: float
    feeding: bool = False  # a thread of TensorFlow's was running the input pipeline's Python

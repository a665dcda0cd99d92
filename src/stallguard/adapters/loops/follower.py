"""Does for a found loop, from samples of its stack, what hooks would do: says when a pass has ended, or the fit."""

from time import monotonic
from types import FrameType

from stallguard.adapters.loops.nest import Nest, Place
from stallguard.adapters.loops.pauses import Pauses
from stallguard.ipc import heartbeat
from stallguard.probe.session import Fit, Session

_MANY_STEPS = 10


class Follower:
    def __init__(self, session: Session, nest: Nest, update: FrameType, *, counts_epochs: bool = True) -> None:
        """`counts_epochs`: there is no loader whose hooks do."""
        self.has_seen_it_outside = False  # so the next update may lie in another loop, such as a second phase's
        self._session, self._counts_epochs = session, counts_epochs
        self._pauses = Pauses()
        self._update_loop = nest.loops[0]
        self._pass_begun_at = self._sampled_at = -1.0  # as counts of steps
        self._follow(nest)
        self._outer_turn = nest.outer_turn(update)

    def updates_in(self, nest: Nest) -> None:
        """On the training thread."""
        self.has_seen_it_outside = False
        if nest.loops[0] != self._update_loop:
            self._update_loop = nest.loops[0]
            self._follow(nest)

    def look(self, fit: Fit, innermost: FrameType) -> None:
        """On the probe's thread."""
        progress = self._session.progress
        if not fit.is_on(innermost):
            self._session.end(fit)
        elif len(self._nest.loops) > 1 and (place := self._nest.place(innermost)):
            steps, context = progress.cells[heartbeat.STEPS], progress.context
            between = place if self._is_between_passes(place, innermost, steps) else None
            if (fitting := self._pauses.context_for(context, steps, between, monotonic())) != context:
                progress.enter(fitting)
            self._count(steps, outside=not self._nest.is_in_inner_loop(place))

    def is_fetching(self, innermost: FrameType) -> bool:
        return self._nest.draws_a_batch(innermost)

    def _follow(self, nest: Nest) -> None:
        self._nest, self._outer_turn = nest, {}
        self._steps_sampled = self._steps_outside = 0

    def _is_between_passes(self, place: Place, innermost: FrameType, steps: float) -> bool:
        """The first fetch of a pass counts too, since it may load a shard or fill a buffer."""
        outside, turn = not self._nest.is_in_inner_loop(place), self._nest.outer_turn(innermost)
        has_turned = any(self._outer_turn.get(variable, address) != address for variable, address in turn.items())
        self._outer_turn |= turn
        if outside or has_turned:
            self._pass_begun_at = steps
        if has_turned and self._counts_epochs:
            self._session.progress.cells[heartbeat.EPOCH] += 1
        return outside or (self._pass_begun_at == steps and self._nest.is_fetching(place))

    def _count(self, steps: float, *, outside: bool) -> None:
        """A loop that many steps leave, such as one over two optimizers, is a part of the loop that takes them."""
        self.has_seen_it_outside |= outside
        if steps == self._sampled_at:
            return
        self._sampled_at = steps
        self._steps_sampled += 1
        self._steps_outside += outside
        if self._steps_outside >= max(_MANY_STEPS, self._steps_sampled / 3):
            self._follow(Nest(self._nest.loops[1:]))
            if self._counts_epochs:  # those were turns of the steps' own loop
                self._session.progress.cells[heartbeat.EPOCH] = 0

"""What every resumable fit on PyTorch shares: its weights, optimizers, loaders and shards."""

import contextlib
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from stallguard.probe.remedies.drafts import CannotSaveError
from stallguard.probe.remedies.request import SaveRequest
from stallguard.probe.remedies.resumable import Boundary, Place, ResumableFit, Resume
from stallguard.probe.safety import swallow
from stallguard.probe.torch import device, files, loaders, shards
from stallguard.probe.torch.prepared_loaders import follow_prepared
from stallguard.probe.torch.shards import ShardedModel
from stallguard.probe.torch.streams import Stream
from stallguard.probe.torch.weights import Weights, WeightsMark

SCRIPTS_CHECKPOINT = ("it is the script's own checkpoint, which holds no more than the framework puts there",)
_BOUNDARIES_AHEAD_OF_DEVICE = 256


class _Evidence(NamedTuple):
    mark: WeightsMark
    groups: list[list[dict[str, Any]]]  # each optimizer's, in which schedules and hooks change the rates


class TorchFit(ResumableFit):
    _weights: Weights | None = None
    _refusal = "training has yet to take a step"

    def _follow_model(
        self,
        modules: Mapping[str, Any],
        optimizers: Sequence[Any],
        stateful: Iterable[object],
        others: Iterable[object] = (),
        wrappers: Iterable[object] = (),
    ) -> None:
        """Call it between steps. `wrappers` are what else may show that the model is sharded."""
        try:
            optimizers = [plain_optimizer(each) for each in optimizers]
            inner = [each for module in modules.values() for each in (*module.modules(), *module.parameters())]
            self._refusal = shards.needs_a_collective([*inner, *optimizers, *wrappers]) or _takes_no_hooks(optimizers)
            if not self._refusal:
                self._follow_weights(modules, optimizers)
                self._follow(stateful, others, self.weights.place, set(map(id, self.weights.parameters)))
        except Exception as error:
            self._refusal = "StallGuard could not follow this model"
            swallow(error, "following the model")
        if self._refusal:
            self.close()

    def _follow_weights(self, modules: Mapping[str, Any], optimizers: Sequence[Any]) -> None:
        self._weights = Weights(modules, optimizers, follow_updates=self.takes_notes)
        self._sharded = {
            name: ShardedModel(module)
            for name, module in modules.items()
            if any(map(shards.is_sharded, module.parameters()))
        }
        if self._weights.device.queues_work:
            self._boundaries = deque(maxlen=_BOUNDARIES_AHEAD_OF_DEVICE)

    @property
    def weights(self) -> Weights:
        if self._weights is None:
            raise CannotSaveError(self._refusal)
        return self._weights

    def close(self) -> None:
        for each in (*self._sources, *filter(None, [self._weights])):
            each.close()
        self._boundaries.clear()
        self._sources, self._weights, self.takes_notes = [], None, False

    def _source_for(self, loader: Any, *, loads_ahead: bool = False) -> Any:
        return loaders.follow(loader, loads_ahead=loads_ahead) or follow_prepared(loader) or Stream(loader)

    def _evidence(self, mark: WeightsMark | None = None) -> _Evidence:
        weights = self.weights
        groups = [[group.copy() for group in each.param_groups] for each in weights.optimizers]
        return _Evidence(mark or weights.mark(), groups)

    def _may_note(self) -> bool:
        """Nothing may be queued while the script captures a graph."""
        return self.takes_notes and not self.weights.device.is_capturing()

    def _reading(self) -> contextlib.AbstractContextManager[None]:
        return self.weights.device.beside_training()

    def _whole(self, boundaries: list[Boundary], request: SaveRequest) -> list[Boundary]:
        """The host may be several updates ahead of a stuck device, whose weights are those of the last one it did."""
        done = [each for each in boundaries if device.is_done(each.weights.mark.event)] or boundaries[:1]
        latest = done[-1].weights.mark
        self.weights.prove(latest, request)
        return [each for each in done[-16:] if self.weights.are_alike(each.weights.mark, latest)]

    def _stands_at(self, place: Place, request: SaveRequest, details: Any = None, *, evaluating: bool) -> Boundary:
        request.check_not_updating()
        device.wait_until_idle()
        if evaluating and (holder := next((each for each in self._holders() if each.holds_weights()), None)):
            raise CannotSaveError(f"it is evaluating, and {holder.name} holds weights that it may have swapped in")
        return self._unnoted(place, self._evidence(), details)

    def _holders(self) -> list[Any]:
        """The objects whose hooks could swap weights in."""
        return [each for each in self._attributes if not hasattr(each.owner, "named_parameters")]

    def _differences(self, boundary: Boundary) -> list[str]:
        found, mark = super()._differences(boundary), boundary.weights.mark
        if moved := self.weights.moved_buffers(mark):
            found.append(f"{moved} have seen one batch more")
        # DDP hands rank 0's buffers to the others before each forward pass.
        rank, first = self._facts.identity.rank, next(iter(self._boundaries), boundary)
        if rank and (moving := self.weights.moved_buffers(mark, first.weights.mark)):
            found.append(f"{moving} are those of rank {rank}")
        return found

    def _shared_details(self, boundary: Boundary) -> dict[str, Any]:
        rates = [
            [{name: value for name, value in group.items() if isinstance(value, float)} for group in groups]
            for groups in boundary.weights.groups
        ]
        return {"rates": rates, "trainable": [each.requires_grad for each in self.weights.parameters]}

    def _optimizer_states(self, boundary: Boundary) -> list[dict[str, Any]]:
        weights = self.weights
        counts = weights.host_counts_at(boundary.weights.mark)
        return list(map(files.optimizer_state, weights.optimizers, boundary.weights.groups, counts))

    def _restore_own_part(self, resume: Resume) -> None:
        """A hook may have frozen or thawed layers at some epoch that is now past."""
        weights = self.weights
        for optimizer, groups in zip(weights.optimizers, resume.shared["rates"], strict=False):
            for group, rates in zip(optimizer.param_groups, groups, strict=False):
                group.update(rates)
        if len(resume.shared["trainable"]) == len(weights.parameters):
            for parameter, trainable in zip(weights.parameters, resume.shared["trainable"], strict=True):
                if parameter.requires_grad != trainable:
                    parameter.requires_grad_(trainable)
        super()._restore_own_part(resume)

    def _position_sources(self, resume: Resume, *, pass_is_over: bool) -> None:
        for source, saved in zip(self._sources, resume.own["data"], strict=False):
            if saved:
                (source.run_again if pass_is_over else source.go_on_from)(saved)
            elif not pass_is_over:
                source.go_on_from(dict.fromkeys(("used", "drawn"), self._batches_to_skip(resume)))

    def _batches_to_skip(self, resume: Resume) -> int:
        """Where no position was noted."""
        return resume.place.batch


def _takes_no_hooks(optimizers: Sequence[Any]) -> str:
    """Private to torch: a wrapper, such as Lookahead, that skips Optimizer's `__init__` has no table of hooks."""
    without = [type(each).__name__ for each in optimizers if not hasattr(each, "_optimizer_step_post_hooks")]
    return f"{without[0]} takes no hooks, so its updates cannot be followed" if without else ""


def plain_optimizer(optimizer: Any) -> Any:
    """Accelerate and Fabric wrap theirs."""
    inner = vars(optimizer).get("optimizer") or vars(optimizer).get("_optimizer")
    is_wrapper = type(optimizer).__module__.startswith(("accelerate", "lightning", "pytorch_lightning"))
    return plain_optimizer(inner) if inner is not None and is_wrapper else optimizer

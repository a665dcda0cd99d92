"""A Keras model's variables: evidence that they are a boundary's, and their file."""

import sys
from pathlib import Path
from typing import Any, NamedTuple

from stallguard.probe.remedies.attributes import stand_in
from stallguard.probe.remedies.drafts import CannotSaveError

NOTE_ATTRIBUTE = "stallguard"
_SAMPLED_VARIABLES, _SAMPLED_VALUES = 4, 8
_JAX_STATE = ("trainable_variables", "non_trainable_variables", "optimizer_variables", "metrics_variables")


class VariablesMark(NamedTuple):
    steps: int  # calls of the step that have returned
    versions: list[int]  # on torch: of the trained variables, and of the others
    sample: list[Any] | None = None
    rate: Any = None
    metrics: list[Any] | None = None


class Variables:
    def __init__(self, model: Any) -> None:
        self._model, self._keras = model, sys.modules["keras"]
        self.backend = self._keras.backend.backend()
        trained = model.trainable_variables
        self._stride = -(-len(trained) // _SAMPLED_VARIABLES) or 1
        self._sampled = trained[:: self._stride]
        self._tracked = [trained, model.non_trainable_variables] if self.backend == "torch" else []
        self.jax_state: Any = None  # as given to the step that is under way

    def mark(self, steps: int, *, with_values: bool, with_metrics: bool = False) -> VariablesMark:
        """`with_values` queues a few small copies, and waits for none."""
        if not with_values:
            return VariablesMark(steps, self._versions())
        if self.backend == "jax" and not self._model._jax_state_synced:
            return self._mark_from_jax(steps)
        rate, metrics = self._rate(), self._model.metrics_variables if with_metrics else None
        return VariablesMark(
            steps,
            self._versions(),
            self._sample(),
            None if rate is None else self.copy(rate),
            metrics and [self.copy(each) for each in metrics],
        )

    def _mark_from_jax(self, steps: int) -> VariablesMark:
        """In mid-epoch the values are outside the model. They cannot be changed, so they need no copy."""
        state, rate = self._model._jax_state, self._rate()
        held = zip(getattr(self._model.optimizer, "variables", ()), state["optimizer_variables"], strict=False)
        rate_now = next((value for variable, value in held if variable is rate), None)
        return VariablesMark(steps, [], state["trainable_variables"][:: self._stride], rate_now)

    def prove(self, mark: VariablesMark, *, in_step: bool) -> None:
        self._bring_back_from_jax(in_step=in_step)
        unchanged = mark.sample is None or self._as_bytes(mark.sample) == self._as_bytes(self._sample())
        if not unchanged or mark.versions[:1] != self._versions()[:1]:
            raise CannotSaveError("the weights have changed since the last update, as when their average is swapped in")

    def differences(self, mark: VariablesMark, *, in_step: bool) -> list[str]:
        if in_step and mark.versions[1:] != self._versions()[1:]:
            return ["dropout's random numbers and batch normalisation's statistics have seen one batch more"]
        return []

    def unsaved(self, mark: VariablesMark) -> dict[str, Any]:
        """What a file of weights leaves out, or holds as it stands now."""
        numpy, rate = self._keras.ops.convert_to_numpy, self._rate()
        return {
            "rate": None if rate is None else numpy(rate if mark.rate is None else mark.rate),
            "metrics": [numpy(each) for each in mark.metrics or self._model.metrics_variables],
            "seeds": [numpy(each) for each in self._seeds()],
            "optimised": self._optimised(),
        }

    def optimizers(self) -> list[Any]:
        return list(self._named_optimizers().values())

    def _named_optimizers(self) -> dict[str, Any]:
        """A model with a `train_step` of its own, such as a GAN, keeps them as attributes."""
        kind = self._keras.optimizers.Optimizer
        return {name: each for name, each in vars(self._model).items() if isinstance(each, kind)}

    def _optimised(self) -> dict[str, list[int]]:
        """Which of the weights each optimizer was built for. That list is private to Keras's optimizers."""
        places = {id(each): place for place, each in enumerate(self._model.weights)}
        return {
            name: [places[id(each)] for each in variables]
            for name, optimizer in self._named_optimizers().items()
            if (variables := getattr(optimizer, "_trainable_variables", ())) and places.keys() >= {*map(id, variables)}
        }

    def write(self, path: Path, note: str) -> None:
        self._model.save_weights(str(path))
        with sys.modules["h5py"].File(path, "r+") as file:
            file.attrs[NOTE_ATTRIBUTE] = note
        _check(path, len(self._model.weights))

    def load(self, path: Path, optimised: dict[str, list[int]] | None = None) -> None:
        """Keras passes over the state of an optimizer that has not been built."""
        model = self._model
        for name, optimizer in self._named_optimizers().items():
            if optimised and name in optimised and not optimizer.built:
                optimizer.build([model.weights[place] for place in optimised[name]])
        if model.optimizer is not None and not model.optimizer.built:
            model.optimizer.build(model.trainable_variables)
        model.load_weights(str(path))

    def restore(self, unsaved: dict[str, Any]) -> None:
        model = self._model
        if unsaved["rate"] is not None:
            self._rate().assign(unsaved["rate"])
        for variables, values in ((model.metrics_variables, unsaved["metrics"]), (self._seeds(), unsaved["seeds"])):
            for variable, value in zip(variables, values, strict=True) if len(variables) == len(values) else ():
                variable.assign(value)

    def _bring_back_from_jax(self, *, in_step: bool) -> None:
        """During an epoch JAX keeps the state outside the model. A stand-in syncs it, so the fit notices nothing."""
        if self.backend != "jax":
            return
        model = self._model
        state = dict(zip(_JAX_STATE, self.jax_state, strict=True)) if in_step else getattr(model, "_jax_state", None)
        if state and (in_step or not model._jax_state_synced):
            if any(getattr(each, "is_deleted", bool)() for each in state["trainable_variables"]):
                raise CannotSaveError("it stands inside a compiled step, which may have changed some of the weights")
            stand_in(model, _jax_state=state, _jax_state_synced=False).jax_state_sync()

    def _rate(self) -> Any:
        """Private to Keras's optimizers. A schedule has no variable."""
        optimizer = getattr(self._model.optimizer, "inner_optimizer", self._model.optimizer)
        rate = getattr(optimizer, "_learning_rate", None)
        return rate if hasattr(rate, "assign") else None

    def _seeds(self) -> list[Any]:
        weights = set(map(id, (*self._model.weights, *self._model.metrics_variables)))
        return [each for each in self._model.variables if id(each) not in weights]

    def _versions(self) -> list[int]:
        return [sum(each.value._version for each in variables) for variables in self._tracked]

    def _sample(self) -> list[Any]:
        return [self.copy(self._first_values(each.value)) for each in self._sampled]

    def copy(self, value: Any) -> Any:
        ops = self._keras.ops
        return ops.copy(ops.stop_gradient(ops.convert_to_tensor(value)))

    def _as_bytes(self, tensors: list[Any]) -> list[bytes]:
        """A mark from JAX holds whole tensors."""
        return [self._keras.ops.convert_to_numpy(self._first_values(each)).tobytes() for each in tensors]

    def _first_values(self, tensor: Any) -> Any:
        return self._keras.ops.ravel(tensor)[:_SAMPLED_VALUES]


def read_note(path: Path) -> str | None:
    with sys.modules["h5py"].File(path, "r") as file:
        return file.attrs.get(NOTE_ATTRIBUTE)  # type: ignore[no-any-return]


def _check(path: Path, wanted: int) -> None:
    h5py, numpy = sys.modules["h5py"], sys.modules["numpy"]
    with h5py.File(path, "r") as file:
        found: list[Any] = []
        file.visititems(lambda _, item: found.append(item) if isinstance(item, h5py.Dataset) else None)
        if len(found) < wanted:
            raise CannotSaveError("the file that was written lacks some of the weights")
        for each in found:
            if each.dtype.kind == "f" and not numpy.isfinite(each[()]).all():
                raise CannotSaveError(f"the weights ({each.name}) hold NaN or infinite values")

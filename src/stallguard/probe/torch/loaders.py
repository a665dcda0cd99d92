"""Where a DataLoader stands in its pass, and how a later process comes to stand there too.

The sampler is run again from the random state that it began with, and no sample that was used is loaded again.
This wraps `DataLoader.__iter__` and its private `_index_sampler`. Without the latter, a loader is not followed.
"""

import contextlib
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import cache, wraps
from itertools import islice
from typing import Any, NamedTuple

from stallguard.probe.remedies.attributes import Attributes, Noted
from stallguard.probe.remedies.notes_text import to_text
from stallguard.probe.remedies.random_state import Generators
from stallguard.probe.safety import warn_once
from stallguard.probe.torch.tuned_loader import tuner

_RECENT_DRAWS = 512  # more than any loader has under way
_followed: dict[int, "FollowedLoader"] = {}  # by the id of the loader, which each keeps alive until it is closed


class _Draw(NamedTuple):
    number: int
    indices: Any
    random: list[Any] | None  # before its samples were loaded, if that is done ahead in this process


class _Pass:
    def __init__(self, samplers: list[Noted], at_start: list[Any]) -> None:
        self.samplers, self.at_start = samplers, at_start
        self.at_first_draw = at_start
        self.draws: deque[_Draw] = deque(maxlen=_RECENT_DRAWS)
        self.drawn = 0
        self.number = 0  # among the passes, where a wrapper counts them
        self.exhausted = False
        self.iterator: Callable[[], Any] = lambda: None  # a weak reference
        self.indices: Iterator[Any] = iter(())


class Position(NamedTuple):
    during: _Pass
    drawn: int
    used: int
    exhausted: bool
    abandoned: bool  # nothing holds the pass's iterator any more


def follow(loader: Any, *, loads_ahead: bool = False) -> "FollowedLoader | None":
    """None for anything but a DataLoader with a sampler. `loads_ahead`: its user keeps a batch in hand."""
    if not has_only_a_sampler(loader):
        return None
    return FollowedLoader(loader, loads_ahead and loader.num_workers == 0)


def has_only_a_sampler(loader: Any) -> bool:
    """A loader that keeps a state of its own, as torchdata's does, is resumed from that."""
    data, kind = sys.modules.get("torch.utils.data"), type(loader)
    if data is None or not issubclass(kind, data.DataLoader) or hasattr(kind, "load_state_dict"):
        return False
    is_stream = isinstance(loader.dataset, data.IterableDataset)
    return not is_stream and _wrap_data_loader() and kind._index_sampler is data.DataLoader._index_sampler


class FollowedLoader:
    def __init__(self, loader: Any, notes_each_draw: bool) -> None:
        self.loader = loader
        self.on_pass: Callable[[], None] = lambda: None
        samplers = _samplers_of(loader)
        self.owners = [loader, loader.dataset, *samplers]  # of generators
        self._samplers = [Attributes(each) for each in samplers]
        self._first_notes = self._note_samplers()
        self._generators = Generators(self.owners)
        self._notes_each_draw = notes_each_draw
        self._pass: _Pass | None = None
        self._going_on: dict[str, Any] | None = None
        _followed[id(loader)] = self

    def close(self) -> None:
        if _followed.get(id(self.loader)) is self:
            del _followed[id(self.loader)]

    def position(self, in_hand: int = 0) -> Position | None:
        """`in_hand`: batches that the loader has given, and that training has not used."""
        if (during := self._pass) is None:
            return None
        iterator = during.iterator()
        given = getattr(iterator, "_num_yielded", during.drawn)
        return Position(during, during.drawn, max(given - in_hand, 0), during.exhausted, iterator is None)

    def saved(self, position: Position) -> dict[str, Any]:
        during, states = position.during, self._generators.states
        draws = [each for each in during.draws if position.used - 1 <= each.number < position.drawn]
        return {
            "number": during.number,
            "used": position.used,
            "drawn": position.drawn,
            "exhausted": position.exhausted,
            "data": self._description(),
            "samplers": [
                each.changed_numbers(noted)[0] for each, noted in zip(self._samplers, during.samplers, strict=True)
            ],
            "at_start": states(during.at_start),
            "at_first_draw": states(during.at_first_draw),
            "draws": {each.number: (_plain(each.indices), each.random and states(each.random)) for each in draws},
        }

    def note_fetch(self) -> None:
        """The sampler's draws tell it all."""

    def differences(self, position: Position | None) -> list[str]:
        if position is None and type(self.loader).__iter__ is not sys.modules["torch.utils.data"].DataLoader.__iter__:
            return [f"the order of the data, since {type(self.loader).__name__} makes its passes in its own way"]
        has_workers = self.loader.num_workers and ((position and position.used) or self.loader.persistent_workers)
        if position and (has_workers or tuner.tuning_for(self.loader.dataset)):
            return ["random numbers that the loader's workers draw, if they draw any"]
        return []

    def go_on_from(self, saved: dict[str, Any]) -> None:
        """The next pass goes on where that one stood."""
        self._going_on = saved
        if saved.get("data", self._description()) != self._description():
            warn_once("data", "the resumed run differs: its data set has another length or other samples than before.")

    def run_again(self, saved: dict[str, Any]) -> None:
        """Leave the sampler, and any persistent workers, as a pass that is over has left them."""
        on_pass, self.on_pass = self.on_pass, lambda: None
        self.go_on_from({**saved, "used": saved["drawn"]})
        with self._generators.set_for_a_while({}):
            sys.modules["torch.utils.data"].DataLoader.__iter__(self.loader)
        self.on_pass = on_pass

    @property
    def length(self) -> float:
        try:
            return len(self.loader)
        except TypeError:
            return float("inf")

    def finish_if_at_end(self, saved: dict[str, Any]) -> None:
        """A `for` loop asks once more after the last batch, and a sampler may then draw random numbers."""
        if self._pass and saved["used"] >= self.length and not saved.get("exhausted"):
            next(self._pass.indices, None)

    def begin_pass(self, begin: Callable[[Any], Any]) -> Any:
        self.on_pass()
        saved = self._going_on
        with self._generators.set_for_a_while(saved.get("at_start", {})) if saved else contextlib.nullcontext():
            if saved and "samplers" in saved:
                self._restore_samplers(saved["samplers"])
            during = self._pass = _Pass(self._note_samplers(), self._generators.note())
            during.number = self._number_of_pass()
            iterator = begin(self.loader)
        during.iterator = weakref.ref(iterator)
        if saved:
            iterator._sampler_iter.catch_up()
            iterator._num_yielded = saved["used"]
        self._going_on = None
        return iterator

    def draws_from(self, sampler: Iterable[Any]) -> Iterator[Any]:
        if self._pass is None:
            return iter(sampler)
        return _Draws(iter(sampler), self._pass, self._generators, self._going_on, self._notes_each_draw)

    def _number_of_pass(self) -> int:
        return 0

    def _note_samplers(self) -> list[Noted]:
        return [each.note(thoroughly=True) for each in self._samplers]

    def _restore_samplers(self, changes: list[dict[str, Any]]) -> None:
        """This process may have begun a pass of its own, so what the earlier one had not changed is put back too."""
        for sampler, first, changed in zip(self._samplers, self._first_notes, changes, strict=False):
            moved, _ = sampler.changed_numbers(sampler.note(thoroughly=True))
            before = vars(sampler.as_it_was(first))
            sampler.restore({name: before[name] for name in moved if name in first} | changed)

    def _description(self) -> list[Any]:
        """A split that is drawn anew in each process shows in its first indices."""
        dataset = self.loader.dataset
        is_subset = isinstance(dataset, sys.modules["torch.utils.data"].Subset)
        length = len(dataset) if hasattr(dataset, "__len__") else None
        return [length, [int(each) for each in dataset.indices[:16]] if is_subset else None]


class _Draws:
    """Stands between a loader's iterator and its sampler."""

    def __init__(
        self, indices: Iterator[Any], during: _Pass, generators: Generators, saved: Any, notes_each_draw: bool
    ) -> None:
        self._indices = during.indices = indices
        self._pass, self._generators = during, generators
        self._saved, self._notes_each_draw = saved, notes_each_draw
        self._again: deque[tuple[Any, Any]] = deque()  # drawn before the rescue and not used, with the random state
        self._put_back: dict[str, Any] | None = None

    def __iter__(self) -> "_Draws":
        return self

    def __next__(self) -> Any:
        during = self._pass
        self.catch_up()
        if self._put_back:
            self._generators.restore(self._put_back)
            self._put_back = None
        if self._again:
            indices, random = self._again.popleft()
            if random:
                self._put_back = self._generators.states(self._generators.note())
                self._generators.restore(random)
        else:
            indices = self._draw()
        random = self._generators.note() if self._notes_each_draw else None
        during.draws.append(_Draw(during.drawn, indices, random))
        during.drawn += 1
        return indices

    def _draw(self) -> Any:
        if self._pass.drawn == 0:
            self._pass.at_first_draw = self._generators.note()
        try:
            return next(self._indices)
        except StopIteration:
            self._pass.exhausted = True
            raise

    def catch_up(self) -> None:
        saved, self._saved = self._saved, None
        if saved is None or not saved["drawn"]:
            return
        known, used = saved.get("draws", {}), saved["used"]
        with self._generators.set_for_a_while(saved.get("at_first_draw", {})):
            self._pass.at_first_draw = self._generators.note()
            replayed = list(islice(enumerate(self._indices), max(used - 1, 0), saved["drawn"]))
            if saved.get("exhausted"):
                self._pass.exhausted = next(self._indices, None) is None
        self._pass.drawn = used
        for number, indices in replayed:
            before, random = known.get(number, (None, None))
            if before is not None and to_text(before) != to_text(_plain(indices)):
                warn_once("order", "the resumed run differs: its sampler does not repeat the order that it had.")
                indices = before
            if number >= used:
                self._again.append((indices, random))
            else:
                self._pass.draws.append(_Draw(number, indices, None))


class _Sampler:
    def __init__(self, sampler: Any, followed: FollowedLoader) -> None:
        self._sampler, self._followed = sampler, followed

    def __iter__(self) -> Iterator[Any]:
        return self._followed.draws_from(self._sampler)

    def __len__(self) -> int:
        return len(self._sampler)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._sampler, name)


@cache
def _wrap_data_loader() -> bool:
    kind = sys.modules["torch.utils.data"].DataLoader
    begin, sampler_of = kind.__iter__, getattr(getattr(kind, "_index_sampler", None), "fget", None)
    if sampler_of is None:
        return False

    @wraps(begin)
    def begin_pass(loader: Any) -> Any:
        followed = _followed.get(id(loader))
        return followed.begin_pass(begin) if followed else begin(loader)

    def index_sampler(loader: Any) -> Any:
        followed = _followed.get(id(loader))
        return _Sampler(sampler_of(loader), followed) if followed else sampler_of(loader)

    kind.__iter__, kind._index_sampler = begin_pass, property(index_sampler)
    return True


def _samplers_of(loader: Any) -> list[Any]:
    found: dict[int, Any] = {}
    unvisited = [loader]
    while unvisited:
        owner = unvisited.pop()
        for name in ("batch_sampler", "sampler", "_sampler", "dataset"):
            inner = getattr(owner, "__dict__", {}).get(name)
            wraps_a_sampler = name != "dataset" or hasattr(inner, "_sampler")  # as Lightning's wrapper for DDP does
            if hasattr(inner, "__dict__") and id(inner) not in found and wraps_a_sampler:
                found[id(inner)] = inner
                unvisited.append(inner)
    return list(found.values())


def _plain(indices: Any) -> Any:
    """None where they are objects, which cannot be compared."""
    try:
        to_text(indices)
    except TypeError:
        return None
    return indices

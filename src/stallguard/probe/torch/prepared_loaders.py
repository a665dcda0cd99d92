"""The position of a DataLoader that Accelerate or Fabric has wrapped. Their wrappers are known by private fields."""

from typing import Any

from stallguard.probe.torch.loaders import FollowedLoader, Position, has_only_a_sampler


def follow_prepared(wrapper: Any) -> FollowedLoader | None:
    """None for any other wrapper, and for one around a loader that cannot be followed."""
    fields = getattr(wrapper, "__dict__", {})
    if "synchronized_generator" in fields and has_only_a_sampler(fields.get("base_dataloader")):
        return _AcceleratesLoader(wrapper)
    if "_num_iter_calls" in fields and has_only_a_sampler(fields.get("_dataloader")):
        return _FabricsLoader(wrapper)
    return None


class _AcceleratesLoader(FollowedLoader):
    """Its wrapper keeps a batch in hand, to know which is the last, and tells the sampler its epoch."""

    def __init__(self, wrapper: Any) -> None:
        super().__init__(wrapper.base_dataloader, notes_each_draw=wrapper.num_workers == 0)
        self._wrapper = wrapper

    def position(self, in_hand: int = 0) -> Position | None:
        return super().position(in_hand + (not self._wrapper.end_of_dataloader))

    def go_on_from(self, saved: dict[str, Any]) -> None:
        super().go_on_from(saved)
        self._wrapper.iteration = saved.get("number", 0)

    def run_again(self, saved: dict[str, Any]) -> None:
        super().run_again(saved)
        self._wrapper.iteration += saved["drawn"] >= self.length  # it counts only the passes that it finishes

    def _number_of_pass(self) -> int:
        return int(self._wrapper.iteration)


class _FabricsLoader(FollowedLoader):
    """Its wrapper tells the sampler its epoch, and counts a pass as that begins."""

    def __init__(self, wrapper: Any) -> None:
        super().__init__(wrapper._dataloader, notes_each_draw=False)
        self._wrapper = wrapper

    def go_on_from(self, saved: dict[str, Any]) -> None:
        super().go_on_from(saved)
        self._wrapper._num_iter_calls = saved.get("number", 0)

    def run_again(self, saved: dict[str, Any]) -> None:
        super().run_again(saved)
        self._wrapper._num_iter_calls += 1

    def _number_of_pass(self) -> int:
        return int(self._wrapper._num_iter_calls) - 1

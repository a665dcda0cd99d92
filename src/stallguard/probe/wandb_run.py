"""Finds the script's W&B run, and lets our series ride on its rows. All use of `Run`'s private parts is here."""

import os
import sys
from collections.abc import Callable, Iterable
from typing import Any

from msgspec.structs import replace

from stallguard.model.tracker import Series, WandbRun


class RunFinder:
    def __init__(self, take_series: Callable[[], Series]) -> None:
        self._take_series = take_series
        self._run: Any = None
        self._found: WandbRun | None = None

    def find(self, loggers: Iterable[object]) -> WandbRun | None:
        """The latest run. Its public properties are avoided: in a child process they attach to it."""
        candidates = [
            *(vars(each).get("_experiment") for each in loggers),
            getattr(sys.modules.get("wandb"), "run", None),
        ]
        for run in candidates:
            state = getattr(run, "__dict__", {})
            settings = state.get("_settings")
            if (
                type(run).__name__ != "Run"
                or settings is None
                or state.get("_is_finished")
                or settings.mode == "disabled"
            ):
                continue
            if run is not self._run and "WANDB_SERVICE" in os.environ:
                self._run, self._found = run, _describe(settings)
                self._ride_along(run)
            break
        if self._found is None:
            return None
        state = vars(self._run)
        return replace(
            self._found, tags=tuple(state["_settings"].run_tags or ()), finished=bool(state.get("_is_finished"))
        )

    def _ride_along(self, run: Any) -> None:
        """A `log` of our own would shift the user's steps or, with commit=False, still add a row at the end."""
        log = getattr(run, "_log", None)
        if not callable(log):
            return

        def log_with_series(data: Any, *args: Any, **kwargs: Any) -> Any:
            return log({**self._take_series(), **data} if isinstance(data, dict) and data else data, *args, **kwargs)

        vars(run)["_log"] = log_with_series


def _describe(settings: Any) -> WandbRun:
    return WandbRun(
        os.environ["WANDB_SERVICE"],
        settings.run_id,
        os.path.abspath(settings.files_dir),
        log_path=os.path.abspath(settings.log_internal),
        name=settings.run_name or "",
        entity=settings.entity or "",
        project=settings.project or "",
        base_url=settings.base_url or "",
        api_key=settings.api_key or "",
        offline=settings.mode in ("offline", "dryrun"),
    )

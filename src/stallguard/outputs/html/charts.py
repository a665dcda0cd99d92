"""The geometry of the report's charts, in percent, so that they fit any width."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from stallguard.model.incident import Incident
from stallguard.model.readings import Sample
from stallguard.model.stacks import Frame, HotStack
from stallguard.model.text import duration, size

_COLUMNS = 400
_BANDED_PHASES = ("startup", "validation", "test", "predict", "checkpoint", "idle")
_Measure = tuple[str, Callable[[Sample], float | None], Callable[[float], str]]
_MEASURES: tuple[_Measure, ...] = (
    ("Step time", lambda each: each.step_seconds, duration),
    ("Data wait", lambda each: each.data_share, "{:.0%}".format),
    ("Host memory", lambda each: each.memory or None, size),
    ("Logging backlog", lambda each: each.backlog, "{:,.0f} items".format),
    ("W&B upload lag", lambda each: each.backlog_seconds, duration),
    ("GPU use", lambda each: each.gpu.busy_percent if each.gpu else None, "{:.0f}%".format),
    ("GPU memory", lambda each: each.gpu.memory_used if each.gpu else None, size),
    ("GPU power", lambda each: each.gpu.watts if each.gpu else None, "{:.0f} W".format),
    ("GPU temperature", lambda each: each.gpu.celsius if each.gpu else None, "{:.0f} C".format),
)


@dataclass(frozen=True)
class Band:
    left: float
    width: float
    kind: str
    title: str


@dataclass(frozen=True)
class Chart:
    title: str
    peak: str
    path: str
    span: str
    bands: list[Band]


@dataclass
class Flame:
    frame: Frame | None = None
    samples: int = 0
    callees: "dict[Frame, Flame]" = field(default_factory=dict)


def charts_of(samples: Sequence[Sample], incidents: Sequence[Incident]) -> list[Chart]:
    if len(samples) < 2:
        return []
    start = min(each.time for each in samples)
    span = max(max(each.time for each in samples) - start, 1e-9)

    def x(time: float) -> float:
        return round(min(max(100 * (time - start) / span, 0), 100), 2)

    columns: dict[int, list[Sample]] = {}
    for sample in samples:
        columns.setdefault(int(x(sample.time) * _COLUMNS / 100), []).append(sample)
    cells = [columns[index] for index in sorted(columns)]
    marks = [
        Band(
            min(x(each.started_at), 99.5),
            max(x(each.started_at + each.seconds) - x(each.started_at), 0.5),
            each.kind,
            f"Incident {each.number}: {each.cause.value}",
        )
        for each in incidents[-200:]
    ]
    phases = []
    for phase, run in groupby(range(len(cells)), key=lambda index: cells[index][0].phase):
        indices = list(run)
        left, right = x(cells[indices[0]][0].time), x(cells[min(indices[-1] + 1, len(cells) - 1)][0].time)
        if phase in _BANDED_PHASES:
            phases.append(Band(left, round(right - left, 2), "phase", phase))
    charts: list[Chart] = []
    for title, value_of, wording in _MEASURES:
        # The highest of a column, so that a spike survives a week's thinning.
        highest = [
            max((value for each in cell if (value := value_of(each)) is not None), default=None) for cell in cells
        ]
        if peak := max(filter(None, highest), default=0):
            path, pen = "", "M"
            for cell, value in zip(cells, highest, strict=True):
                path += (
                    ""
                    if value is None
                    else f"{pen}{x(cell[0].time)} {100 - 90 * value / peak:.1f}" + ("h0" if pen == "M" else "")
                )
                pen = "M" if value is None else "L"
            charts.append(Chart(title, wording(peak), path, duration(span), (phases if not charts else []) + marks))
    return charts


def flame_graph(profile: Sequence[HotStack]) -> Flame:
    """Library frames that only pass a call on are folded away, so that the user's lines stand out."""
    root = Flame()
    for row in profile:
        frames = [frame for index, frame in enumerate(row.stack) if frame.user or index < 4][:24]
        node = root
        node.samples += row.samples
        for frame in reversed(frames):
            node = node.callees.setdefault(frame, Flame(frame))
            node.samples += row.samples
    return root

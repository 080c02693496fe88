"""Line charts, as coordinates for the page's SVG."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, median
from typing import Any

LEFT, RIGHT, TOP, BOTTOM = 48, 468, 10, 200
_SMOOTHING = 10

Average = Callable[[list[float]], float]


@dataclass(frozen=True)
class Chart:
    title: str
    note: str
    x_label: str
    lines: Mapping[str, str]  # name: SVG points
    x_ticks: Sequence[tuple[float, str]]
    y_ticks: Sequence[tuple[float, str]]


def _chart(
    title: str, note: str, x_label: str, series: Mapping[str, Sequence[tuple[int, float]]], top: float | None = None
) -> Chart:
    xs = sorted({x for points in series.values() for x, _ in points})

    def across(x: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * (x - xs[0]) / max(1, xs[-1] - xs[0]), 1)

    def up(y: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * y / (top or 1), 1)

    return Chart(
        title,
        note,
        x_label,
        {name: " ".join(f"{across(x)},{up(y)}" for x, y in points) for name, points in series.items()},
        [(across(x), str(x)) for x in range(xs[0], xs[-1] + 1, max(1, (xs[-1] - xs[0] + 4) // 6))],
        [(up(y * (top or 1)), f"{y * top:.2g}" if top else f"{y:.0%}") for y in (0, 0.25, 0.5, 0.75, 1)],
    )


def _smoothed(curve: Sequence[Mapping[str, Any]], name: str, average: Average = fmean) -> list[tuple[int, float]]:
    points = [(entry["step"], entry[name]) for entry in curve if entry[name] is not None]
    return [
        (x, average([y for _, y in points[max(0, at + 1 - _SMOOTHING) : at + 1]])) for at, (x, _) in enumerate(points)
    ]


def charts(summary: Mapping[str, Any]) -> list[Chart]:
    made = []
    if len(coverage := summary.get("coverage", [])) > 1 and summary["command"] == "eval":
        names = {
            "unbiased": "pass@k",
            "in_order": "of the first k",
            "majority": "majority",
            "guessing": "blind guessing",
        }
        series = {label: [(point["k"], point[name]) for point in coverage] for name, label in names.items()}
        note = "How often one of k replies is right, beside their majority and as many blind guesses."
        made.append(_chart("Coverage", note, "k", series))
    if len(curve := summary.get("training", {}).get("curve", [])) > 1:
        names = {"agreement": "agrees with the vote", "unreadable": "unreadable"}
        series = {label: _smoothed(curve, name) for name, label in names.items() if any(e[name] for e in curve)}
        note = f"On each step's questions, as a mean of {_SMOOTHING} steps. It shows learning, not truth."
        made += [_chart("During training", note, "step", series)] if series else []
        # TRL's estimate spikes on a token that a layer path chose and the policy would not.
        if len(divergence := _smoothed(curve, "kl", median)) > 1:
            note = f"The KL divergence, as a median of {_SMOOTHING} updates. At 0, the model is as it began."
            top = max(value for _, value in divergence) or 1.0
            made.append(_chart("How far the model has moved", note, "step", {"KL": divergence}, top))
    return made

"""Prints and draws the results of a benchmark."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

# Maps the name of each figure of one run to its value. The first is the one that is compared.
Figures = dict[str, float]

_PLOT_TITLES = {
    "many": "8 adapters, 8 at a time",
    "base": "No adapter, 8 at a time",
    "single": "One adapter, one at a time",
}


@dataclass
class Result:
    """Holds the figures of one workload on one contender, for each round."""

    benchmark: str
    workload: str
    contender: str
    references: list[str]  # the contenders that this one is compared with
    rounds: list[Figures] = field(default_factory=list)

    @property
    def main_figure(self) -> str:
        return next(iter(self.rounds[0]))

    @property
    def group(self) -> str:
        return self.workload.rpartition(":")[0]

    def values(self, figure: str) -> list[float]:
        return [figures[figure] for figures in self.rounds]

    def summary(self, figure: str) -> float:
        """Returns the median over the rounds, or the maximum of a "longest" figure."""
        values = self.values(figure)
        return max(values) if figure.startswith("longest") else median(values)


def format_results(results: Sequence[Result]) -> str:
    """Shows each result's main figure with its ratios and rounds, and then its other figures."""
    workload_width = max((len(result.workload) for result in results), default=0)
    contender_width = max((len(result.contender) for result in results), default=0)
    lines = []
    for result in results:
        main, *others = result.rounds[0]
        name = f"{result.workload:<{workload_width}}  {result.contender:<{contender_width}}"
        notes = _ratios(result, results)
        if len(result.rounds) > 1:
            notes.append("rounds: " + " ".join(map(_format, result.values(main))))
        lines.append(" | ".join([f"{name}  {_format(result.summary(main)):>7} {main}", *notes]))
        if others:
            details = ", ".join(f"{other} {_format(result.summary(other))}" for other in others)
            lines.append(" " * (len(name) + 2) + details)
    return "\n".join(lines)


def median_ratio(dividend: Result, divisor: Result) -> float:
    """Returns the median of the ratios of the main figure, in the rounds that both have run."""
    figure = dividend.main_figure
    pairs = zip(dividend.values(figure), divisor.values(figure), strict=False)
    return median([top / bottom for top, bottom in pairs if bottom] or [math.nan])


def draw(results: Sequence[Result], path: Path) -> None:
    """Draws the speeds of the benchmark `quantized`."""
    from matplotlib import rc_context  # only --plot needs it
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 2.6), layout="constrained")
    panels = figure.subplots(1, len(_PLOT_TITLES), sharex=True, sharey=True)
    for panel, (workload, title) in zip(panels, _PLOT_TITLES.items(), strict=True):
        bars = [result for result in results if result.workload == workload]
        labels = [bar.contender for bar in bars]
        speeds = [bar.summary("tokens/s") for bar in bars]
        colours = ["#0b6e99" if label.startswith("lorabay") else "#9a9a9a" for label in labels]
        panel.bar_label(panel.barh(labels, speeds, color=colours), fmt="%.0f", padding=3)
        panel.set(title=title, xlabel="output tokens/s")
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)


def _ratios(result: Result, results: Sequence[Result]) -> list[str]:
    """Compares a result with other contenders, and with the first workload of its group."""
    group = [other for other in results if other.group == result.group]
    comparable = [other for other in group if other.main_figure == result.main_figure]
    notes = []
    for other in comparable:
        if other.workload == result.workload and other.contender in result.references:
            notes.append(f"{_format(median_ratio(result, other))} x {other.contender}")
    first = next(other for other in comparable if other.contender == result.contender)
    if first is not result:
        notes.append(f"{_format(median_ratio(result, first))} x {first.workload}")
    return notes


def _format(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"

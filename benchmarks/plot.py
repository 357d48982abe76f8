"""The picture of the throughput benchmark."""

from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

TITLES = {
    "many": "32 adapters, 16 at a time",
    "base": "No adapter, 16 at a time",
    "single": "One adapter, one at a time",
}
COLOURS = {"lorabay": "#0b6e99", "lorabay, AVX2": "#7db8d1"}


def draw(speeds: dict[tuple[str, str], float], limits: dict[str, float], path: Path) -> None:
    """`speeds` is by workload and contender."""
    figure = Figure(figsize=(10, 2.6), layout="constrained")
    panels = figure.subplots(1, len(limits), sharex=True, sharey=True)
    for panel, (workload, limit) in zip(panels, limits.items(), strict=True):
        own = {name: speed for (key, name), speed in speeds.items() if key == workload}
        bars = panel.barh(list(own), own.values(), color=[COLOURS.get(n, "#9a9a9a") for n in own])
        panel.bar_label(bars, fmt="%.0f", label_type="edge", padding=3)
        line = panel.axvline(limit, color="#c0392b", linestyle=":", label="the machine's limit")
        panel.set(title=TITLES[workload], xlabel="output tokens/s")
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    panels[-1].legend(handles=[line], loc="lower right", frameon=False)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)

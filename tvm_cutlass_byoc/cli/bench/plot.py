"""Draws the latencies of a comparison."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure

from ...files import replacing_file

_OURS, _PEER = "#2f7d32", "#9aa0a6"


def draw_latencies(panels: Mapping[str, Mapping[str, float]], title: str, path: Path) -> None:
    """A panel for each input shape, with a bar for each engine's milliseconds. Ours comes first."""
    bars = [len(medians) for medians in panels.values()]
    figure = Figure(figsize=(7, 0.9 + 0.3 * sum(bars) + 0.35 * len(bars)), layout="constrained")
    all_axes = figure.subplots(len(panels), squeeze=False, height_ratios=bars)[:, 0]
    for axes, (shape, medians) in zip(all_axes, panels.items(), strict=True):
        ours, *peers = times = list(medians.values())
        drawn = axes.barh(list(medians), times, color=[_OURS, *[_PEER] * len(peers)])
        labels = [f"{ours:.3g} ms", *(f"{time:.3g} ms, {time / ours:.2f}x" for time in peers)]
        axes.bar_label(drawn, labels, padding=4)
        axes.set(xlim=(0, 1.3 * max(times)), xticks=[])
        axes.set_title(shape, loc="left", fontsize="medium")
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.suptitle(f"{title}: median latency", parse_math=False)
    with replacing_file(path if path.suffix else path.with_suffix(".png")) as draft:
        figure.savefig(draft, dpi=110, metadata={"Date": None})

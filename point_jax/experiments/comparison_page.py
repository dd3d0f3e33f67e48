"""Presents a comparison's results as Markdown tables and as CMC curves."""

import io
from collections.abc import Mapping
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from PIL import Image

from point_jax.experiments import markdown

Results = Mapping[str, Mapping[str, Any]]

_PAPER_MAP = {  # POINT's Table 1, on MS and on NCAA
    "Most-Center": (50.9, 30.0),
    "Max-Scale": (73.9, 31.8),
    "Max-Saliency": (40.3, 26.4),
    "Max-Face": (35.7, 31.4),
    "Max-Pedestrian": (30.7, 24.7),
    "SVR-Person": (75.9, 64.5),
    "VIP": (76.1, 53.2),
    "Ramanathan et al., a video model": (None, 61.8),
    "PersonRank": (88.6, 74.1),
    "POINT": (92.0, 97.3),
}
_MAX_PLOTTED_RANK = 15
_MARKERS = "osD^v<>PX*h"


def format_page(results: Results, data: str) -> str:
    """Returns the Markdown page of a comparison on the dataset named `data`."""

    def build_row(name: str, result: Mapping[str, Any]) -> list[object]:
        if "skipped" in result:
            return [name, "skipped", None, None, None]
        bounds = result["mAP_interval"]
        interval = f"{bounds[0]:.1f}–{bounds[1]:.1f}" if bounds else None
        speed = result["images_per_second"]
        if speed >= 20:
            speed = round(speed)
        return [name, result["mAP"], interval, result["rank1"], speed]

    notes = [
        f"{name}: {note}"
        for name, result in results.items()
        for note in result.get("notes", [f"Skipped, as {result.get('skipped')}."])
    ]
    return markdown.format_page(
        f"Every method on the test split of {data}",
        markdown.format_table(
            ["Method", "mAP", "95% interval", "Rank-1", "Images a second"],
            [build_row(*item) for item in results.items()],
        ),
        markdown.format_bullets(notes),
        _format_event_table(_drop_skipped(results)),
        "## The papers' own mAP\n\nQuoted, on their datasets; not measured here.\n",
        markdown.format_table(
            ["Method", "MS", "NCAA"], [[name, *values] for name, values in _PAPER_MAP.items()]
        ),
    )


def plot_cmc_curves(results: Results, data: str) -> Image.Image:
    """Plots the CMC curve of every method that was scored."""
    with matplotlib.rc_context({"text.parse_math": False}):  # a name with $ in it stays text
        figure = Figure(figsize=(8, 4.5), dpi=130, layout="constrained")
        axes = figure.subplots()
        scored = dict(sorted(_drop_skipped(results).items(), key=lambda item: -item[1]["mAP"]))
        for index, result in enumerate(scored.values()):
            curve = result["cmc"][:_MAX_PLOTTED_RANK]
            marker = _MARKERS[index % len(_MARKERS)]
            axes.plot(range(1, len(curve) + 1), curve, marker=marker, ms=4)
        axes.set(
            xlabel="k", ylabel="Images with an important person in the top k, %", ylim=(0, 102)
        )
        axes.set_title(f"CMC on the test split of {data}", fontsize=10, wrap=True)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(alpha=0.3)
        labels = [f" {name} ({result['mAP']:.1f})" for name, result in scored.items()]
        figure.legend(axes.lines, labels, loc="outside right center", title="Method (mAP)")
        file = io.BytesIO()
        figure.savefig(file)
    return Image.open(file)


def _drop_skipped(results: Results) -> Results:
    return {name: result for name, result in results.items() if "skipped" not in result}


def _format_event_table(scored: Results) -> str:
    events = next((result["by_event"] for result in scored.values()), None)
    if not events:
        return ""
    rows = [
        [
            event,
            event_result["images"],
            *(result["by_event"].get(event, {}).get("mAP") for result in scored.values()),
        ]
        for event, event_result in events.items()
    ]
    return "## mAP by event\n\n" + markdown.format_table(["Event", "Images", *scored], rows)

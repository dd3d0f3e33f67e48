"""Formats the results of benchmarks.run as a Markdown table."""

from collections.abc import Sequence
from typing import Any

from point_jax.experiments import markdown

_HEADINGS = ["Case", "Precision", "JAX", "Ours, ms", "Twin, ms", "Speed-up", "Over float32 twin"]


def format_table(rows: Sequence[dict[str, Any]]) -> str:
    cells = [format_cells(row) for row in rows]
    column_count = max(map(len, cells), default=0)
    return markdown.format_table(
        _HEADINGS[:column_count], [row + [""] * (column_count - len(row)) for row in cells]
    )


def format_cells(row: dict[str, Any]) -> list[str]:
    """Returns a row's cells. The last PyTorch result has JAX's dtype; earlier ones are float32."""
    jax_result = row["ours"]
    cells = [row["case"], jax_result["dtype"], row["jax"], _format_timing(jax_result)]
    if row["twins"]:
        torch_result = row["twins"][-1]
        cells.append(f"{_format_timing(torch_result)}, {torch_result['mode']}")
        cells += [
            f"{result['median'] / jax_result['median']:.2f}×" for result in reversed(row["twins"])
        ]
    return cells


def _format_timing(result: dict[str, Any]) -> str:
    """Returns the median (minimum–maximum) in milliseconds, and the peak memory."""
    seconds = (result["median"], min(result["seconds"]), max(result["seconds"]))
    median, minimum, maximum = (1000 * value for value in seconds)
    digits = int(median < 100)
    times = f"{median:.{digits}f} ({minimum:.{digits}f}–{maximum:.{digits}f})"
    return f"{times}, {result['peak_host_gb']:.1f} GB"

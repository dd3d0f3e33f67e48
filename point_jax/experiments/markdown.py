"""Writes Markdown, escaping names and labels so that they are shown as plain text."""

import re
from collections.abc import Iterable, Sequence


def escape_text(text: object) -> str:
    # An underscore within a word is not emphasis, so names such as max_scale stay unescaped.
    return re.sub(r"([\\`*\[\]<>|&~$]|\b_|_\b)", r"\\\1", " ".join(str(text).split()))


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Returns a table, in which floats have one decimal and None is a dash."""

    def format_cell(cell: object) -> str:
        if cell is None:
            return "–"
        return escape_text(f"{cell:.1f}" if isinstance(cell, float) else cell)

    def format_row(cells: Sequence[object]) -> str:
        return f"| {' | '.join(map(format_cell, cells))} |\n"

    return format_row(header) + "|---" * len(header) + "|\n" + "".join(map(format_row, rows))


def format_bullets(lines: Iterable[str]) -> str:
    return "".join(f"- {escape_text(line)}\n" for line in lines)


def format_page(title: str, *parts: str) -> str:
    return "\n".join([f"# {escape_text(title)}\n", *filter(None, parts)])

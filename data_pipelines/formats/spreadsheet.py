"""Reads a table as spreadsheets save it: with any of three delimiters, and optional title rows."""

import csv
import dataclasses
import io
import itertools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from data_pipelines.errors import UserError
from data_pipelines.utils import paths

FORMULA_PREFIX = re.compile(r"'*[=+\-@]")  # the start of a formula, after any escaping quotes
_MAX_TITLE_ROWS = 50
_AMBIGUOUS_NUMBER = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")  # 1,234: a decimal, or a thousand?
_NUMBER = re.compile(r"[-+]?[\d.,]+")
_TRUE_VALUES, _FALSE_VALUES = {"1", "true", "yes", "y", "x"}, {"0", "false", "no", "n", ""}


def read_text(file: Path) -> str:
    try:
        return file.read_bytes().decode("utf-8-sig")
    except UnicodeError:
        raise UserError(f"{file} is not UTF-8 text; save it as UTF-8.") from None


def escape_cell(text: str) -> str:
    """Escapes `text` so that a spreadsheet displays it, and does not evaluate it as a formula."""
    text = re.sub(r"[\x00-\x1f]", " ", paths.escape_surrogates(text)).strip()
    return f"'{text}" if FORMULA_PREFIX.match(text) else text


def unescape_cell(cell: str) -> str:
    """Reverses `escape_cell`."""
    return cell.removeprefix("'") if FORMULA_PREFIX.match(cell) else cell


def parse_boolean(value: object, column: str = "important") -> bool:
    word = re.sub(r"[.,]0+$", "", str(value).strip().lower())
    if word not in _TRUE_VALUES | _FALSE_VALUES:
        raise ValueError(f"{column} is {value!r}; write 1 or 0, true or false, or yes or no")
    return word in _TRUE_VALUES


@dataclasses.dataclass(frozen=True)
class Table:
    """A parsed table.

    Attributes:
        columns: The requested columns that are present, by names such as `image_width`.
        rows: Each row's number, and its cells by column.
        delimiter: The detected delimiter.
        header: The names of all columns, before aliases were replaced.
    """

    columns: list[str]
    rows: list[tuple[int, dict[str, str]]]
    delimiter: str
    header: list[str]

    def get_distinct_values(self, column: str) -> set[str]:
        """Returns the distinct nonempty cells of `column`."""
        return {row.get(column, "") for _, row in self.rows} - {""}

    def infer_decimal_mark(self, columns: Sequence[str]) -> str:
        """Returns the decimal mark that the numbers in `columns` use, or "" if they disagree.

        If no number shows it, the mark is the one that usually goes with the delimiter.
        """
        cells = {row.get(column, "") for _, row in self.rows for column in columns}
        unambiguous = [cell for cell in cells if not _AMBIGUOUS_NUMBER.fullmatch(cell)]
        marks = [mark for mark in ".," if any(mark in cell for cell in unambiguous)]
        if not marks:
            return "," if self.delimiter == ";" else "."
        return marks[0] if len(marks) == 1 else ""


def parse_number(cell: str, column: str, decimal_mark: str) -> float:
    """Parses a cell as a number. An empty cell, or one such as "n/a", gives NaN."""
    if cell.lower() in ("", "na", "n/a", "null", "none"):
        return math.nan
    if _AMBIGUOUS_NUMBER.fullmatch(cell) and cell[-4] != decimal_mark:
        raise ValueError(
            f"{column} is {cell}, in which the separator may mark decimals or thousands; remove "
            "any thousands separators"
        )
    try:
        return float(cell.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        raise ValueError(f"{column} is {cell!r}; write a number") from None


class _Row(NamedTuple):
    """A row, with the `lines` of the file that it spans: several, if a cell has a line break."""

    number: int
    cells: list[str]
    lines: list[str]


def read_table(
    file: Path,
    required: Sequence[str],
    optional: Sequence[str] = (),
    rename: Callable[[list[str]], list[str]] = list,
) -> Table:
    """Reads the `required` and `optional` columns, as named after `rename`, and ignores others."""
    # The extra line makes a row with an unclosed quote span lines, even if it is the last row.
    lines = [*io.StringIO(read_text(file), None), "\n"]
    best_match: list[str] = []
    for delimiter in ",;\t":
        rows = _parse_rows(file, lines, delimiter)
        for row in itertools.islice(rows, _MAX_TITLE_ROWS):
            raw_header = _normalize_header(row.cells)
            header = rename(raw_header)
            best_match = max(best_match, [name for name in required if name in header], key=len)
            if len(best_match) == len(required):
                columns = [name for name in header if name in (*required, *optional)]
                _check_quotes(file, row, delimiter, len(required))
                checked = (_check_quotes(file, row, delimiter, len(required)) for row in rows)
                indices = {name: header.index(name) for name in columns}
                if repeated := [name for name in columns if columns.count(name) > 1]:
                    raise UserError(f"{file} has two columns named {repeated[0]}; keep one.")
                data_rows = list(_iter_data_rows(file, raw_header, indices, checked))
                return Table(columns, data_rows, delimiter, raw_header)
    missing = [name for name in required if name not in best_match]
    missing_hint = f" It lacks {', '.join(missing)}." if best_match else ""
    raise UserError(f"{file} needs a header row: {','.join(required)}.{missing_hint}")


def _parse_rows(file: Path, lines: list[str], delimiter: str) -> Iterator[_Row]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    row_number, start = 1, 0
    try:
        for cells in reader:
            yield _Row(row_number, [cell.strip() for cell in cells], lines[start : reader.line_num])
            row_number, start = row_number + 1, reader.line_num
    except csv.Error as error:
        if reader.line_num > start + 1:  # the cell exceeded the reader's size limit
            raise _make_quote_error(file, row_number) from None
        raise UserError(f"{file} is not a table ({error}); save it as CSV.") from None


def _check_quotes(file: Path, row: _Row, delimiter: str, column_count: int) -> _Row:
    """Returns `row`. Raises `UserError` if it spans lines because of an unclosed quote."""
    if len(row.lines) == 1:
        return row
    try:
        cells = next(csv.reader(row.lines, delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error:
        raise _make_quote_error(file, row.number) from None
    if any("\n" in cell and _contains_row(cell, delimiter, column_count) for cell in cells):
        raise _make_quote_error(file, row.number)
    return row


def _contains_row(cell: str, delimiter: str, column_count: int) -> bool:
    """Returns whether `cell` contains a row: `column_count` values, with an image or a box."""
    values = [value.strip(' "') for value in cell.replace("\n", delimiter).split(delimiter)]
    runs = itertools.groupby(values, lambda value: bool(_NUMBER.fullmatch(value)))
    has_box = any(are_numbers and len(list(run)) >= 4 for are_numbers, run in runs)
    has_image = any(paths.is_image(Path(value)) for value in values)
    return cell.count(delimiter) >= column_count - 1 and (has_box or has_image)


def _make_quote_error(file: Path, row_number: int) -> UserError:
    return UserError(
        f"{file}, row {row_number}: a quote opens a cell and is not closed, "
        "so the cell includes the rows below; close the quote, or remove it."
    )


def _normalize_header(row: Sequence[str]) -> list[str]:
    return [re.sub(r"[\s-]+", "_", cell.strip("\N{BOM}").lower()) for cell in row]


def _iter_data_rows(
    file: Path, header: list[str], column_indices: dict[str, int], rows: Iterator[_Row]
) -> Iterator[tuple[int, dict[str, str]]]:
    first = min(column_indices.values())
    for row_number, row, _ in rows:
        if any(row[len(header) :]):
            raise UserError(
                f"{file}, row {row_number}: it has more cells than the header. "
                "Put quotes around a value with a comma in it."
            )
        row += [""] * (len(header) - len(row))
        if any("\n" in cell for cell in (row[index] for index in column_indices.values())):
            raise UserError(f"{file}, row {row_number}: a cell spans lines; close its quote.")
        repeats_header = header[first] in row[first].lower() and _normalize_header(row) == header
        if any(row) and not repeats_header:
            yield row_number, {name: row[index] for name, index in column_indices.items()}

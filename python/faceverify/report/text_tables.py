"""Tables as plain text, Markdown, CSV and LaTeX, and the number format of their rates."""

import csv
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from faceverify.storage.text_rows import format_row

TABLE_SUFFIXES = (".csv", ".tex")
LATEX_LINE_LENGTH = 90  # characters; a wider table wraps its long cells
MAX_UNWRAPPED_LENGTH = 30
_MARKUP = re.compile(r"\*\*(.+?)\*\*|`(.+?)`")
_LATEX_ESCAPES = str.maketrans(
    {character: rf"\{character}" for character in "&%$#_{}"}
    | {character: f"{{{character}}}" for character in "[*"}  # `\\` would read these as its arguments
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "`": r"\textasciigrave{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "±": r"$\pm$", "†": r"\dag{}"}
    | dict.fromkeys(map(chr, [*range(32), 127]), " ")
)


class Markup(str):
    """A cell with Markdown's `**bold**` and `code` spans. Any other string is literal text."""


@dataclass(frozen=True)
class Estimate:
    """A numeric cell that is displayed as `text`. CSV has a column for each of `values`.

    A key of `values` is appended to the column's title. The main value has the key "".
    """

    text: str
    values: Mapping[str, float | str]

    @classmethod
    def from_deviation(cls, mean: float, deviation: float, decimal_count: int = 2) -> Estimate:
        """Return the fraction `mean` and its standard `deviation`, in percent."""
        text = f"{100 * mean:.{decimal_count}f} ± {100 * deviation:.{decimal_count}f}"
        return cls(text, {"": 100 * mean, "SD": 100 * deviation})

    @classmethod
    def from_interval(cls, mean: float, bounds: Sequence[float], number_format: str) -> Estimate:
        """Return the fraction `mean` and the two `bounds` of its interval, in percent with `number_format`."""
        values = {"": 100 * mean, "low": 100 * bounds[0], "high": 100 * bounds[1]}
        return cls("{} ({} to {})".format(*(format(value, number_format) for value in values.values())), values)


type Cell = str | int | Estimate


@dataclass(frozen=True)
class TextTable:
    """A table for several formats. With `is_grouped`, only CSV repeats equal consecutive cells of the first column."""

    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    notes: Sequence[str] = ()
    is_grouped: bool = False

    def select_columns(self, titles: Mapping[str, str]) -> TextTable:
        """Return the columns that are keys of `titles`, renamed to its values, without the notes."""
        indices = [self.header.index(title) for title in titles]
        return TextTable(list(titles.values()), [[row[index] for index in indices] for row in self.rows])

    def format_text(self) -> str:
        """Return the aligned table and its notes, in ASCII apart from the cells' own text."""
        rows = [[_format_plain(cell).replace("±", "+/-") for cell in row] for row in self._get_displayed_rows()]
        left_count = next((index for index in range(len(self.header)) if self._is_numeric(index)), 1)
        notes = [note.replace("±", "+/-") for note in self.notes]
        return "\n".join([format_aligned_table([self.header, *rows], left_count), *(["", *notes] if notes else [])])

    def format_markdown(self) -> str:
        rows = [list(map(_format_cell, row)) for row in self._get_displayed_rows()]
        return "\n".join([format_markdown_table(self.header, rows), *(["", *self.notes] if self.notes else [])])

    def format_csv(self) -> str:
        """Return the table with one number per cell, and without its notes."""
        values = [[_get_csv_values(cell) for cell in row] for row in self.rows]
        columns = [
            (index, key)
            for index in range(len(self.header))
            for key in dict.fromkeys(key for row in values for key in row[index])
        ]
        header = [f"{self.header[index]} {key}".strip() for index, key in columns]
        return format_csv([header, *([row[index].get(key) for index, key in columns] for row in values)])

    def format_latex(self) -> str:
        """Return a booktabs `tabular` that shrinks to the line width if necessary. The notes become comments."""
        rows = self._get_displayed_rows()
        lines = [r"% Requires \usepackage{array,booktabs,graphicx}"]
        lines += [f"% {line}" for note in self.notes for line in escape_latex(note).strip().splitlines()]
        lines.append(r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%")
        lines += [rf"\begin{{tabular}}{{{''.join(map(self._get_latex_column, range(len(self.header))))}}}", r"\toprule"]
        for index, row in enumerate([self.header, *rows]):
            if index == 1 or (index and self.is_grouped and row[0]):
                lines.append(r"\midrule")
            lines.append(" & ".join(map(_format_latex_cell, row)) + r" \\")
        return "\n".join([*lines, r"\bottomrule", r"\end{tabular}}", ""])

    def _get_displayed_rows(self) -> list[Sequence[Cell]]:
        return [
            ["", *row[1:]] if self.is_grouped and index and row[0] == self.rows[index - 1][0] else row
            for index, row in enumerate(self.rows)
        ]

    def _is_numeric(self, column_index: int) -> bool:
        cells = [row[column_index] for row in self.rows if row[column_index] != ""]
        is_number = [not isinstance(cell, str) or bool(re.fullmatch(r"[\d.,]+", cell)) for cell in cells]
        return 2 * sum(is_number) > len(cells)

    def _get_latex_column(self, column_index: int) -> str:
        widths = [
            max(len(_format_plain(cell)) for cell in cells) for cells in zip(self.header, *self.rows, strict=True)
        ]
        if sum(widths) > LATEX_LINE_LENGTH and widths[column_index] > MAX_UNWRAPPED_LENGTH:
            return r">{\raggedright\arraybackslash}p{15em}"
        return "r" if self._is_numeric(column_index) else "l"


def list_table_files(stems: Iterable[str]) -> list[str]:
    """Return the names of the files that `write_tables` creates for the keys `stems`."""
    return [stem + suffix for stem in stems for suffix in TABLE_SUFFIXES]


def write_tables(tables: Mapping[str, TextTable], staging_directory: Path) -> None:
    """Write each of `tables` to KEY.csv and KEY.tex in `staging_directory`."""
    for stem, table in tables.items():
        for name, text in zip(list_table_files([stem]), (table.format_csv(), table.format_latex()), strict=True):
            (staging_directory / name).write_text(text, encoding="utf-8", newline="")


def format_csv(rows: Iterable[Iterable[object]]) -> str:
    """Return `rows` as comma-separated text that a spreadsheet does not evaluate, with six significant digits."""
    return "".join(f"{format_row(row, '.6g', csv.excel)}\n" for row in rows)


def escape_latex(text: str) -> str:
    """Return LaTeX that typesets `text` literally, on one line."""
    return re.sub(r"-(?=-)", "-{}", text.translate(_LATEX_ESCAPES))


def format_aligned_table(rows: Sequence[Sequence[str]], left_count: int = 1) -> str:
    """Return `rows` with the first `left_count` columns left-aligned and the other columns right-aligned."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    specs = [f"{'<' if index < left_count else '>'}{width}" for index, width in enumerate(widths)]
    return "\n".join("  ".join(map(format, row, specs)).rstrip() for row in rows)


def format_markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *rows))


def format_percent(rate: float) -> str:
    """Format `rate` with two decimals, or more if needed for two significant digits of `rate` or 1 - `rate`."""
    tail = min(rate, 1 - rate)
    decimal_count = next((count for count in range(2, 9) if 100 * tail >= 10.0 ** (1 - count)), 2)
    return f"{100 * rate:.{decimal_count}f}%"


def _format_cell(cell: Cell) -> str:
    return cell.text if isinstance(cell, Estimate) else f"{cell:,}" if isinstance(cell, int) else cell


def _format_plain(cell: Cell) -> str:
    return _MARKUP.sub(r"\1\2", cell) if isinstance(cell, Markup) else _format_cell(cell)


def _get_csv_values(cell: Cell) -> Mapping[str, object]:
    return cell.values if isinstance(cell, Estimate) else {"": cell if isinstance(cell, int) else _format_plain(cell)}


def _format_latex_cell(cell: Cell) -> str:
    if isinstance(cell, Estimate):
        return re.sub(r"(?<!\w)-(?=\d)", "$-$", _format_latex_cell(cell.text))
    if not isinstance(cell, Markup):
        return escape_latex(_format_cell(cell))
    parts = _MARKUP.split(cell)  # literal text, a bold span or None, a code span or None, literal text...
    templates = ("{}", r"\textbf{{{}}}", r"\texttt{{{}}}")
    return "".join(templates[index % 3].format(escape_latex(part)) for index, part in enumerate(parts) if part)

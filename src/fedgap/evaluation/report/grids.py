"""A table of the report, and its forms for a spreadsheet and for LaTeX."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from string import ascii_lowercase
from typing import Any

import pandas as pd

from fedgap.evaluation.document import Difference, Entry
from fedgap.evaluation.wording import bounds, capital, number, printable

_LATEX = {
    **{letter: f"\\{letter}" for letter in "&%$#_{}"},
    # Braced, because after a row's \\ they would be read as its options.
    **{letter: f"{{{letter}}}" for letter in "[]*"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
}


@dataclass(frozen=True)
class Cell:
    """A number as people read it, and as a spreadsheet should get it."""

    text: str
    value: float | None = None
    interval: str = ""
    more: Mapping[str, float] = field(default_factory=dict)
    """Further spreadsheet columns, by the ending of their heading."""
    reason: str | None = None
    """Why there is no value, or no interval."""
    shade: float | None = None
    """From 0 to 1, in a heat map."""


Row = list[str | Cell]


@dataclass(frozen=True)
class Grid:
    name: str
    """The stem of its exported files."""
    caption: str
    headings: Sequence[str]
    rows: Sequence[Sequence[str | Cell]]
    grouped: bool = False
    """Whether the first column names groups of rows."""

    @property
    def footnotes(self) -> dict[str, str]:
        """Each reason's mark. Letters, since a digit after a number would read as a power."""
        reasons = dict.fromkeys(c.reason for row in self.rows for c in row if isinstance(c, Cell) and c.reason)
        return {reason: ascii_lowercase[at % 26] * (at // 26 + 1) for at, reason in enumerate(reasons)}

    def is_numeric(self, column: int) -> bool:
        return any(isinstance(row[column], Cell) for row in self.rows)


def measured(entry: Entry | Difference | None, digits: int = 3) -> Cell:
    if entry is None:
        return Cell("")
    signed, value, low, high = isinstance(entry, Difference), entry.value, entry.low, entry.high
    if value is None:
        return Cell("undefined", reason=entry.reason)
    if low is None or high is None:
        reason = f"no interval, since {entry.reason}" if entry.reason else None
        return Cell(number(value, digits, signed), value, reason=reason)
    return Cell(number(value, digits, signed), value, bounds(low, high, digits, signed), {"low": low, "high": high})


def count(value: float | None) -> Cell:
    return Cell("") if value is None else Cell(f"{value:,.0f}", value)


def without_blanks(grid: Grid) -> Grid:
    kept = [at for at in range(len(grid.headings)) if any(row[at] not in ("", Cell("")) for row in grid.rows)]
    return replace(grid, headings=[grid.headings[at] for at in kept], rows=[[r[at] for at in kept] for r in grid.rows])


def spreadsheet(grid: Grid, stamp: str) -> pd.DataFrame:
    """Unrounded numbers, with a column of its own for each end of an interval."""
    columns: list[tuple[str, list[Any]]] = []
    for heading, *column in zip(grid.headings, *grid.rows, strict=True):
        cells = [cell for cell in column if isinstance(cell, Cell)]
        columns.append((heading, [cell.value if isinstance(cell, Cell) else cell for cell in column]))
        for ending in dict.fromkeys(ending for cell in cells for ending in cell.more):
            columns.append((f"{heading} {ending}", [cell.more.get(ending) for cell in cells]))
        if any(cell.reason for cell in cells):
            columns.append((f"{heading} reason", [cell.reason for cell in cells]))
    if stamp:
        columns.append(("Note", [stamp] * len(grid.rows)))
    return pd.concat([pd.Series(values, name=heading, dtype=object) for heading, values in columns], axis=1)


def latex(grid: Grid, stamp: str) -> str:
    """A table environment that needs the booktabs and graphicx packages."""
    marks, skip = grid.footnotes, int(grid.grouped)
    width = len(grid.headings) - skip

    def cell_text(cell: str | Cell) -> str:
        if isinstance(cell, str):
            return _escaped(cell)
        text = re.sub(r"-(?=\d)", "$-$", _escaped(f"{cell.text} ({cell.interval})" if cell.interval else cell.text))
        return text + (f"\\textsuperscript{{{marks[cell.reason]}}}" if cell.reason else "")

    body, group = [], None
    for row in grid.rows:
        if grid.grouped and row[0] != group:
            group = row[0]
            body.append(f"\\multicolumn{{{width}}}{{l}}{{\\textit{{{cell_text(group)}}}}} \\\\")
        body.append(" & ".join(map(cell_text, row[skip:])) + r" \\")
    notes = [f"\\textsuperscript{{{mark}}}{_escaped(capital(reason))}." for reason, mark in marks.items()]
    alignment = "".join("r" if grid.is_numeric(column) else "l" for column in range(skip, len(grid.headings)))
    lines = [
        r"% Needs \usepackage{booktabs,graphicx}",
        r"\begin{table}[htbp]",
        r"\centering\small",
        f"\\caption{{{_escaped(f'{grid.caption} {stamp}'.strip())}}}",
        f"\\label{{tab:{grid.name}}}",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        f"\\begin{{tabular}}{{{alignment}}}",
        r"\toprule",
        " & ".join(map(_escaped, grid.headings[skip:])) + r" \\",
        r"\midrule",
        *body,
        r"\bottomrule",
        r"\end{tabular}}",
        *([r"\par\smallskip\footnotesize " + " ".join(notes)] if notes else []),
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def _escaped(text: str) -> str:
    return "".join(_LATEX.get(letter, letter) for letter in printable(text))

"""Writes the report, and its figures and tables as files for a paper."""

from pathlib import Path

from fedgap.evaluation.document import Document
from fedgap.evaluation.report.figures import FIGURES, figures
from fedgap.evaluation.report.grids import latex, spreadsheet
from fedgap.evaluation.report.page import report_html
from fedgap.evaluation.report.tables import TABLES, tables
from fedgap.evaluation.wording import stamp
from fedgap.files import write_text
from fedgap.tables.writing import write_csv


def write_report(document: Document, folder: Path) -> None:
    drawn, grids = figures(document), tables(document)
    write_text(folder / "report.html", report_html(document, drawn, grids))
    # Stale files go by name, since these folders may also hold files of the user's.
    for name in FIGURES:
        path = folder / "figures" / f"{name}.svg"
        if name in drawn:
            write_text(path, drawn[name])
        else:
            path.unlink(missing_ok=True)
    for name in TABLES:
        csv, tex = (folder / "tables" / f"{name}.{suffix}" for suffix in ("csv", "tex"))
        if name in grids:
            write_csv(csv, spreadsheet(grids[name], stamp(document)))
            write_text(tex, latex(grids[name], stamp(document)))
        else:
            csv.unlink(missing_ok=True)
            tex.unlink(missing_ok=True)

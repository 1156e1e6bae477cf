"""The report as one HTML file, and a short form of it for notebooks."""

import base64
from collections.abc import Mapping

import jinja2

from fedgap.evaluation import sentences, wording
from fedgap.evaluation.document import Document
from fedgap.evaluation.report.figures import figures
from fedgap.evaluation.report.grids import Grid
from fedgap.evaluation.report.tables import tables

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("fedgap.evaluation.report"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.globals.update(wording=wording, sentences=sentences)


def report_html(document: Document, drawn: Mapping[str, str], grids: Mapping[str, Grid]) -> str:
    return _TEMPLATES.get_template("report.html").render(results=document, figures=drawn, tables=grids)


def notebook_html(document: Document) -> str:
    # As an image, because notebooks strip inline SVG and let its styles leak into other cells.
    forest = base64.b64encode(figures(document, ["forest"]).get("forest", "").encode()).decode()
    return _TEMPLATES.get_template("notebook.html").render(results=document, forest=forest, tables=tables(document))

"""Spells a document as HTML that survives being saved, and keeps it within a size."""

from __future__ import annotations

from base64 import b64encode
from collections.abc import Callable, Mapping

from jinja2 import Environment, PackageLoader
from markupsafe import Markup

from nbgrad.report.views.document import Document, Tone

#: What one cell's HTML may take. With its text twin and its escapes, that is about 200 kB of a notebook.
MOST_BYTES = 160_000
MARKS = {"+": Tone.GREEN, "-": Tone.RED, ">": Tone.ORANGE}

#: A view, given how much of its usual detail to have, from 1 down.
View = Callable[[float], Document]

templates = Environment(loader=PackageLoader("nbgrad.report.views"), autoescape=True, auto_reload=False)
templates.globals.update(Tone=Tone, MARKS=MARKS)
templates.filters["data_uri"] = lambda svg: "data:image/svg+xml;base64," + b64encode(svg.encode()).decode()


def as_html(document: Document) -> str:
    return templates.get_template("document.html").render(document=document).strip()


def as_page(title: str, sections: Mapping[str, Document]) -> str:
    bodies = [(heading, Markup(as_html(document))) for heading, document in sections.items()]
    return templates.get_template("page.html").render(title=title, sections=bodies)


def fitted(view: View) -> tuple[Document, str]:
    """A view with as much detail as fits, and its HTML."""
    detail = 1.0
    while True:
        document = view(detail)
        html = as_html(document)
        if (size := len(html.encode())) <= MOST_BYTES or detail < 0.01:
            return document, html
        detail *= 0.85 * MOST_BYTES / size

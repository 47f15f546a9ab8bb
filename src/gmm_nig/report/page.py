"""A `Report` as one HTML page that needs no other file."""

import base64
import io
from typing import Any

import jinja2
import numpy as np
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.image import imsave

from .pictures import SHADES, draw_curves, draw_scans, legend, paint
from .tables import COLUMNS, COMPARED, cell, number

_CONFUSED = 20  # classes in the confusion matrix


def render(report: Any) -> str:
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("gmm_nig.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters |= {"number": number, "percent": lambda share: number(100 * share)}
    titles, classes = list(report.scans[0].confidence), len(report.class_names)
    colours = legend([view for shown in report.worst for view in shown.views], classes)
    labelled = (
        {"curves": _embedded(draw_curves(report)), **_classes(report)} if report.scores else {}
    )
    return pages.get_template("report.html").render(
        report=report,
        names=report.class_names,
        titles=titles,
        ends=list(dict.fromkeys([titles[0], titles[-1]])),
        headings={key: COLUMNS[key][0] for key in COMPARED},
        cell=cell,
        enumerate=enumerate,
        scans=_embedded(draw_scans(report)),
        pictures=[_picture(shown, colours, classes) for shown in report.worst],
        colours=colours,
        shades=", ".join(map(to_hex, SHADES.to_rgba(np.linspace(0, 1, 9)))),
        **labelled,
    )


def _classes(report: Any) -> dict[str, Any]:
    """The classes in the truth or among our labels, commonest first, and how they are confused."""
    confusions = {title: np.array(scores["confusion"]) for title, scores in report.scores.items()}
    confusion = next(reversed(confusions.values()))
    support, errors = confusion.sum(1), confusion - np.diag(confusion.diagonal())
    order = [c for c in np.argsort(-support, kind="stable") if support[c] or errors[:, c].any()]
    most = np.argsort(-errors.sum(0) - errors.sum(1), kind="stable")[:_CONFUSED]
    with np.errstate(invalid="ignore"):
        return {
            "order": order,
            "confused": order if len(order) <= _CONFUSED else [c for c in order if c in most],
            "support": support,
            "shares": confusion / support[:, None],
            "mistaken": [row.argmax() if row.any() else None for row in errors],
            "precision": {title: c.diagonal() / c.sum(0) for title, c in confusions.items()},
        }


def _picture(shown: Any, colours: dict[int, str], classes: int) -> dict[str, Any]:
    views = [
        (view, {title: _embedded(rgb) for title, rgb in paint(view, colours, classes).items()})
        for view in shown.views
    ]
    return {"row": shown.row, "views": views}


def _embedded(picture: Figure | np.ndarray) -> str:
    buffer = io.BytesIO()
    if isinstance(picture, Figure):
        picture.savefig(buffer, format="png", dpi=110)
    else:
        imsave(buffer, picture, format="png", origin="upper", pil_kwargs={"compress_level": 3})
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()

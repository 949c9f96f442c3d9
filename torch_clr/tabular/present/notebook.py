"""An estimator as a notebook shows it."""

from functools import partial
from typing import Any

from torch_clr.tabular.present import cards, drawings
from torch_clr.tabular.present.markup import html_of, picture, tag


def notebook_html(estimator: Any) -> str:
    """The summary, and a picture of the slopes or, if there are none, of the means."""
    if not hasattr(estimator, "model_"):
        return html_of(tag("pre", repr(estimator)))
    model = estimator.model_
    plot = cards.slopes_picture(model)
    if plot is None:
        plot = picture(partial(drawings.draw_means, model, model.figures), "The observed and the predicted means.", 2.4)
    return html_of(tag("div", tag("pre", f"{estimator!r}\n\n{estimator.summary()}"), plot))

"""An estimator as a notebook shows it."""

from functools import partial
from typing import Any

from torch_clr.tabular.present import drawings
from torch_clr.tabular.present.document import Plot
from torch_clr.tabular.present.html_writer import as_notebook_cell


def notebook_html(estimator: Any) -> str:
    """Return what a notebook shows of an estimator: its summary, and a plot of its slopes or else of its means."""
    if not hasattr(estimator, "model_"):
        return as_notebook_cell(repr(estimator))
    model = estimator.model_
    means = Plot(partial(drawings.draw_means, model, model.figures), "The observed and the predicted means.", 2.4)
    return as_notebook_cell(f"{estimator!r}\n\n{estimator.summary()}", drawings.slopes_plot(model) or means)

"""An estimator as a notebook shows it."""

from typing import Any

from torch_clr.tabular.effects import effects_of
from torch_clr.tabular.present.column_sections import effect_plots
from torch_clr.tabular.present.html_writer import as_notebook_cell

_PLOTTED_COLUMNS = 3


def notebook_html(estimator: Any) -> str:
    """Return what a notebook shows of an estimator: its summary, and plots of its largest effects."""
    if not hasattr(estimator, "model_"):
        return as_notebook_cell(repr(estimator))
    outputs = effects_of(estimator.model_, estimator._predicts_outside)
    plots = effect_plots(outputs[0], _PLOTTED_COLUMNS) if len(outputs) == 1 else []
    return as_notebook_cell(f"{estimator!r}\n\n{estimator.summary()}", plots)

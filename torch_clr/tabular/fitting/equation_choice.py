"""Which equations an estimator's arguments ask for, and their fit on given rows."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from torch_clr.equations import Equation, Generalised, GuardedLeastSquares, default_equation
from torch_clr.support.notices import reported_by_caller
from torch_clr.support.transforming import no_derivatives
from torch_clr.tabular.coding.coded import CodedRows, as_tensor
from torch_clr.tabular.model.coded_rule import ALWAYS, Segment, Term
from torch_clr.tabular.model.parameters import Parameters

_BATCH_CELLS = 2**22


def rule_equation(parameters: Parameters, plain: Sequence[int] | None = None) -> Equation:
    """That of a rule's rows. `plain` are the columns of `y` that are neither derived nor the levels of a category."""
    if parameters.fitter is not None:
        return parameters.fitter
    given = parameters.family, parameters.select, parameters.max_predictors
    return default_equation(*given, extrapolate=parameters.extrapolate, plain=plain)


def global_equation(parameters: Parameters) -> Equation:
    """That of all rows: guarded least squares, unless the rules' equations select, or are shrunk to keep totals."""
    is_shrunk = parameters.max_segments or not parameters.family.is_quadratic
    if parameters.select or (is_shrunk and parameters.fitter is None):
        return rule_equation(parameters)
    return GuardedLeastSquares(parameters.max_predictors)


@no_derivatives()
def fitted_segments(
    equation: Generalised, rows: CodedRows, masks: Sequence[np.ndarray], terms: Sequence[tuple[Term, ...]] = ()
) -> list[Segment]:
    """The fit of each (N,) mask of the rows, as one batch. They are under these conditions, or else always hold."""
    if not masks:
        return []
    used = np.any(masks, axis=0)
    rows, segments = rows[used], []
    _, y, z, weight = rows.tensors()
    offset = None if rows.exposure is None else as_tensor(rows.offset)[None]
    for weights in (as_tensor(np.array(masks)[:, used]) * weight).split(max(_BATCH_CELLS // max(y.numel(), 1), 1)):
        with reported_by_caller():
            fits, limits = equation(y[None], z[None], weights, offset), equation.limits(y[None], weights)
        segments += [Segment.of(ALWAYS, fit, None if limits is None else limits[at]) for at, fit in enumerate(fits)]
    return [replace(each, terms=own) for each, own in zip(segments, terms or [ALWAYS] * len(masks), strict=True)]

"""Read a bend as a straight line in each part of a table whose rows lie on one side of its knot.

The parts share their terms, so a bend at the edge of a rule could otherwise stand in for the rule's own slope. That
equation would be harder to read, and would not go on at that slope beyond the training range.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from torch_clr.tabular.coding.predictors import Predictor
from torch_clr.tabular.fitting.equation_set import EquationSet

# A part lies on one side of a knot if it reaches past the knot by less than this, as a root mean square over its rows
# and in standard deviations of its cells.
_OVERHANG = 0.02


@dataclass(frozen=True)
class _StraightBend:
    """A bend at `place` that in one `part` is 0 or, if it `rises`, the predictor at `line` less the `knot`."""

    part: int
    place: int
    line: int
    knot: float
    rises: bool


@dataclass(frozen=True, eq=False)
class Straightening:
    """An (N, d) `design` in which some `bends` have been made straight, and the way back from its coefficients."""

    design: np.ndarray
    bends: list[_StraightBend]

    @classmethod
    def of(cls, predictors: Sequence[Predictor], design: np.ndarray, masks: np.ndarray) -> "Straightening":
        """Return the design with each bend made straight in each part, of (S, N) `masks`, on one side of it."""
        lines = {each.column: place for place, each in enumerate(predictors) if each == Predictor(each.column)}
        design, bends = design.copy(), []
        for place, bend in enumerate(predictors):
            for part, mask in enumerate(masks if bend.transform == "bend" else ()):
                offsets = design[mask, lines[bend.column]] - bend.knot
                below, above = (np.mean(each**2) ** 0.5 for each in (offsets.clip(max=0), offsets.clip(min=0)))
                if min(below, above) <= _OVERHANG * offsets.std():
                    design[mask, place] = offsets * (below < above)
                    bends.append(_StraightBend(part, place, lines[bend.column], bend.knot, below < above))
        return cls(design, bends)

    def restated(self, found: EquationSet) -> EquationSet:
        """Return equations that were fitted to `design` as equations on the predictors' own values."""
        coef, intercepts = found.coef.copy(), found.intercepts.copy()
        for bend in self.bends:
            slope, coef[bend.part, bend.place] = coef[bend.part, bend.place] * bend.rises, 0.0
            coef[bend.part, bend.line] += slope
            intercepts[bend.part] -= slope * bend.knot
        return replace(found, coef=coef, intercepts=intercepts)

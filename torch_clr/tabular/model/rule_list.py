"""Search for an ordered list of segments, and apply one."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from torch_clr.equations import Equation, Huber, LeastSquares
from torch_clr.logic.columns import Columns
from torch_clr.pipeline import ConditionalLinearRegression
from torch_clr.results import Status
from torch_clr.support.notices import reported_by_caller
from torch_clr.tabular.coding.coded import CodedRows
from torch_clr.tabular.segment import Segment, search_arrays, segments_of

MIN_ROWS = 20
ROUNDING = 1e-9  # a share of the weight may fall this far short of mu through rounding alone
_MAX_CANDIDATES = 10
SCREENED = (
    "The table is wide, so the search screened its columns, and may have missed a rule that shows only in a pair "
    "of them."
)
# The module's own warnings name settings that its shells lack.
NOTICES = {
    Status.NOT_CONVERGED: "List regression did not converge, so the search relied on its other starts.",
    Status.TRACE_BOUND_MISSED: "List regression stopped short of its bound, so its starts may have been poor.",
    Status.EMPTY_LIST: "List regression found no equation, so the search relied on its other starts.",
    Status.MU_RAISED: "The search asked for more rows than mu, since any equation would fit so few.",
    Status.SCREENED: f"{SCREENED} To search more closely, name fewer in condition_on and regress_on "
    "(--condition-on, --regress-on).",
    Status.FITTED_ON_SAMPLE: "The equation was fitted on the rows that were searched, and not on all.",
}


@dataclass(frozen=True)
class Settings:
    """The estimator's arguments that the search obeys."""

    mu: float
    k: int
    max_terms: int
    n_segments: int
    solver: str
    seed: int
    progress: bool
    equation: Equation = field(default_factory=Huber)
    objective: str = "error"


@dataclass(frozen=True, eq=False)
class RuleList:
    """The `segments` in order, the candidates for first place, and what went wrong."""

    segments: list[Segment]
    candidates: list[Segment]
    notices: list[str]


def find_rule_lists(
    rows: CodedRows,
    categorical: np.ndarray,
    settings: Settings,
    weights: np.ndarray,
    mus: np.ndarray,
    blocks: np.ndarray | None = None,
) -> list[RuleList]:
    """Search canonical rows for each of (B, N) `weights` and (B,) `mus`, as one batch, and then the rows that are left.

    A weight of 0 leaves a row out. Each segment takes `mu` of the whole table. `blocks` (N,) labels related rows.
    """
    lists = [RuleList([], [], []) for _ in weights]
    wanted, left = mus * weights.sum(1), np.array(weights, np.float64)
    going = list(range(len(lists)))
    for number in range(settings.n_segments):
        for place in [place for place in going if _ends(lists[place], rows, left[place], wanted[place], settings)]:
            going.remove(place)
        if not going:
            break
        shares = np.minimum(wanted[going] / left[going].sum(1), 1.0)
        found = find_segments(rows, categorical, settings, left[going], shares, blocks)
        for place, (candidates, notices) in zip(going, found, strict=True):
            lists[place].segments.append(candidates[0])
            lists[place].candidates.extend([] if number else candidates)
            lists[place].notices.extend(notice for notice in notices if notice not in lists[place].notices)
            left[place, candidates[0].covers(rows.cells)] = 0
    return lists


def find_segments(
    rows: CodedRows,
    categorical: np.ndarray,
    settings: Settings,
    weights: np.ndarray,
    mus: np.ndarray,
    blocks: np.ndarray | None,
) -> list[tuple[list[Segment], list[str]]]:
    """One call of the module: each problem's candidates and notices."""
    module = ConditionalLinearRegression(
        1.0,
        settings.k,
        settings.solver,
        settings.seed,
        columns=Columns(len(categorical), categorical),
        max_terms=settings.max_terms,
        objective=settings.objective,
        equation=settings.equation,
        max_candidates=_MAX_CANDIDATES,
        progress=settings.progress,
    )
    with reported_by_caller():
        result = search_arrays(module, rows.cells, rows.predictors, rows.target, weights, mu=mus, blocks=blocks)
    sampled = f"The search saw a sample of {result.searched_rows:,} rows. The coverage and the equation come from all."
    common = [sampled] if result.searched_rows < len(rows) else []
    return [
        (segments_of(result[place]), [*(text for flag, text in NOTICES.items() if status & flag), *common])
        for place, status in enumerate(result.status.tolist())
    ]


def first_match(segments: Sequence[Segment], cells: np.ndarray) -> np.ndarray:
    """The index of the first segment that covers each row, or -1."""
    match = np.full(len(cells), -1)
    for index, segment in reversed(list(enumerate(segments))):
        match[segment.covers(cells)] = index
    return match


def predict(segments: Sequence[Segment], match: np.ndarray, predictors: np.ndarray) -> np.ndarray:
    """Apply to each row the equation of `segments[match]`, so the last one where nothing matched."""
    prediction = np.array([segment.intercept for segment in segments])[match]
    # A matrix product would let a row's last digits depend on the other rows and on the machine.
    for values, coefs in zip(predictors.T, np.array([segment.coef for segment in segments]).T, strict=True):
        prediction += coefs[match] * values
    return prediction


def _ends(found: RuleList, rows: CodedRows, left: np.ndarray, wanted: float, settings: Settings) -> bool:
    """Whether the rows `left` allow no further search. If so, the list gets its notice, and one segment at least."""
    count, least = int((left > 0).sum()), max(MIN_ROWS, settings.equation.unknowns(rows.predictors.shape[1] + 1) + 2)
    if count >= least and rows.cells.shape[1] and left.sum() >= wanted * (1 - ROUNDING):
        return False
    if found.segments:
        found.notices.append(
            f"Found {len(found.segments)} of the {settings.n_segments} segments: too few rows are left for another "
            "that covers mu of the table. A smaller mu leaves more."
        )
        return True
    too_few = f"A search needs {least} distinct rows and the table has {count}"
    found.notices.append(
        f"{too_few if count < least else 'No column can enter the condition'}, so the condition is always true."
    )
    design = np.column_stack([np.ones(len(rows)), rows.predictors])
    equation = LeastSquares() if isinstance(settings.equation, Huber) else settings.equation
    weights = equation(*(torch.from_numpy(each.copy()) for each in (design, rows.target, left))).numpy()
    found.segments.append(Segment(((),), weights[1:], float(weights[0])))
    found.candidates.extend(found.segments)
    return True

"""The current version of the JSON format, which docs/reference/saved-models.md describes. Pickles hold the same data.

The fields of these records are the keys of the format, and every key is required. `RuleData` describes the kind "rule",
and so on. The records only validate: `plain_data.py` converts between their data and the objects that do the work.
A new key needs an entry in `steps.py`, which says what the data without that key meant.
"""

import math
import sys
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, JsonValue, WrapValidator, with_config

# A number that is NaN if there were no rows to measure it on. JSON holds that as null.
Measure = Annotated[float, WrapValidator(lambda value, check: math.nan if value is None else check(value))]
# A count, an index or a seed. The bounds keep arithmetic on these numbers from overflowing.
Whole = Annotated[int, Field(gt=-(2**63), lt=2**64)]
Cell = bool | int | float | str
# A family or a fitter, as its "name" and its settings. A pickle holds the object, which may be a user's own.
Named = dict[str, JsonValue]
Objective = Literal["error", "gain"]


@dataclass
class SpellingData:
    kind: Literal["number", "date", "boolean", "text"]
    decimal: str
    thousands: str
    units: tuple[str, ...]
    patterns: tuple[str, ...]
    order: str


@dataclass
class ColumnData:
    name: str
    kind: Literal["number", "boolean", "category", "date"]
    levels: tuple[Cell, ...]
    zoned: bool
    typical: Cell
    missing: Whole
    spelling: SpellingData | None
    duration: bool
    unlisted: float
    fences: tuple[float | None, float | None]
    has_outliers: bool


@dataclass
class PredictorData:
    column: str
    level: Cell | None
    spread: float
    largest: float
    transform: Literal["bend", "log", "missing", "beyond", "effects"] | None
    knot: float
    floor: float
    ends: tuple[float, float] | None
    effects: tuple[tuple[Cell, float], ...]
    number: Whole


@dataclass
class SchemaData:
    names: tuple[str, ...]
    named: bool
    columns: tuple[ColumnData, ...]
    predictors: tuple[PredictorData, ...]


@dataclass
class ComparisonData:
    column: str
    operator: Literal["<=", ">", "==", "!=", "missing", "in", "not in", "not missing"]
    value: Cell | tuple[Cell, ...] | None


@dataclass
class ConjunctionData:
    literals: tuple[ComparisonData, ...]


@dataclass
class DisjunctionData:
    terms: tuple[ConjunctionData, ...]


@dataclass
class TermFitData:
    rows: Whole
    coverage: float
    error: Measure


@dataclass
class DomainData:
    places: tuple[Whole, ...]
    low: tuple[float, ...]
    high: tuple[float, ...]
    centre: tuple[float, ...]
    whitening: tuple[tuple[float, ...], ...]
    distance: float
    sway: float
    levels: dict[str, tuple[Whole, ...]] | None
    values: tuple[float, float] | None
    special: dict[str, tuple[float, ...]] | None
    constant: float | None


@dataclass
class TotalsData:
    exposure: float
    observed: float
    predicted: Measure


@dataclass
class RuleData:
    condition: DisjunctionData
    coef: tuple[float, ...] | tuple[tuple[float, ...], ...]
    intercept: float | tuple[float, ...]
    rows: Whole
    coverage: float
    error: Measure
    terms: tuple[TermFitData, ...]
    domain: DomainData | None
    limits: tuple[tuple[float, float] | None, ...] | None
    totals: TotalsData | None
    class_totals: tuple[TotalsData, ...]


@dataclass
class EstimateData:
    value: Measure
    low: Measure
    high: Measure


@dataclass
class CurvePointData:
    mu: float
    coverage: EstimateData
    error: EstimateData
    global_error: EstimateData


@dataclass
class CalibrationPointData:
    predicted: Measure
    observed: EstimateData
    event: Cell | None


@dataclass
class BandData:
    column: str
    label: str
    share: float
    predicted: Measure
    observed: EstimateData
    event: Cell | None


@dataclass
class DistributionData:
    column: str
    cells: tuple[float | None, ...]
    shares: tuple[tuple[float, ...], ...]


@dataclass
class CoefficientData:
    name: str
    value: Measure
    standard_error: Measure
    low: Measure
    high: Measure
    elsewhere: Measure
    elsewhere_standard_error: Measure
    p_value: Measure
    differs: bool


@dataclass
class RuleFiguresData:
    coverage: EstimateData
    error: EstimateData
    global_error: EstimateData
    term_errors: tuple[Measure, ...]
    radii: tuple[float, ...]
    coefficients: tuple[CoefficientData, ...]
    observed: EstimateData | None
    predicted: Measure | None
    bias: EstimateData | None


@dataclass
class FiguresData:
    folds: Whole
    rows: Whole
    verdict: Literal["beats_global", "quieter", "nothing"]
    coverage: EstimateData
    error: EstimateData
    global_error: EstimateData
    global_error_all: EstimateData
    rules: tuple[RuleFiguresData, ...]
    curve: tuple[CurvePointData, ...]
    plain_error: EstimateData | None
    constant_error: EstimateData | None
    reason: Literal["constant", "plain", "few_large_errors", "unproven", "slopes", "too_few_rows"] | None
    source: Literal["folds", "confirm", "new"]
    split: str
    rest: RuleFiguresData | None
    error_all: EstimateData | None
    boosted_error: EstimateData | None
    auc: Measure | None
    global_auc: Measure | None
    boosted_auc: Measure | None
    calibration: tuple[CalibrationPointData, ...]
    by_column: tuple[BandData, ...]
    covers_all: bool
    max_segments: Whole | None
    constant_error_all: EstimateData | None
    units: str | None
    new_unit_error: EstimateData | None
    series: str | None
    later_error: EstimateData | None
    exposure_scale: tuple[float, float] | None
    exposure_levels: tuple[tuple[float, ...], ...]
    accuracy: EstimateData | None


@dataclass
class ThresholdRangeData:
    column: str
    operator: str
    value: Cell
    share: float
    low: Cell | None
    high: Cell | None


@dataclass
class StabilityData:
    split: str
    trust: Literal["rule", "rows", "neither"]
    overlap: float
    columns: dict[str, float]
    thresholds: tuple[ThresholdRangeData, ...]
    usually: float
    sometimes: float
    conditions: tuple[DisjunctionData, ...]


@dataclass
class PathPointData:
    mu: float
    coverage: float
    reached: Measure
    certified: bool


@dataclass
class CertificateData:
    within: float
    relative: bool
    reliability: float
    confidence: float
    certified: bool
    mu: float
    reached: Measure
    lower_bound: float
    path: tuple[PathPointData, ...]


@dataclass
class ContrastData:
    column: str
    level: Cell | None
    covered: Cell
    rest: Cell


@dataclass
class ColumnProfileData:
    column: str
    mean: float
    spread: float
    ends: tuple[float, float] | None
    missing: tuple[float, ...]
    new: tuple[float, ...]
    slope: float
    doubts: tuple[float, float]


@dataclass
class ModelData(SchemaData):
    target: str
    target_spread: float
    rows: Whole
    incomplete_rows: Whole
    rules: tuple[RuleData, ...]
    global_fit: RuleData
    candidates: tuple[RuleData, ...]
    figures: FiguresData | None
    notices: tuple[str, ...]
    family: Named
    objective: Objective
    searched: bool
    stability: StabilityData | None
    certificate: CertificateData | None
    contrasts: tuple[ContrastData, ...]
    reading: dict[str, JsonValue] | None
    rest: RuleData | None
    uncovered: TotalsData | None
    distributions: tuple[DistributionData, ...]
    covers_all: bool
    classes: tuple[Cell, ...] | None
    exposure: str | None
    # The ceiling is a logarithm, whose exponential must be a float.
    ceiling: Annotated[float, Field(le=math.log(sys.float_info.max))] | None
    profiles: tuple[ColumnProfileData, ...]


@dataclass
class ParametersData:
    mu: float
    condition_on: tuple[Whole | str, ...] | None
    regress_on: tuple[Whole | str, ...] | None
    k: Whole
    max_terms: Whole
    n_segments: Whole
    outside: Literal["global", "rest", "nan"]
    folds: Whole | None
    curve: bool | tuple[float, ...]
    solver: Literal["native", "cvxpylayers"]
    random_state: Whole
    confirm: float | None
    resamples: Whole | None
    family: Named
    objective: Objective
    max_predictors: Whole | None
    within: float | None
    reliability: float | None
    confidence: float
    condition: str | None
    select: bool
    extrapolate: bool
    fitter: Named | None
    max_segments: Whole | None
    monotonic_cst: tuple[tuple[str, Literal[-1, 1]], ...] | None
    require: tuple[str, ...] | None


@with_config(ConfigDict(strict=True, extra="forbid", allow_inf_nan=False))
@dataclass
class FitData:
    """The content of a model's file, and the fitted state of a pickled estimator."""

    parameters: ParametersData
    model: ModelData


@dataclass
class PeriodData:
    first: Cell
    last: Cell
    rows: Whole
    error: EstimateData
    bias: EstimateData


@dataclass
class ColumnShiftData:
    column: str
    measure: Literal["mean", "commonest", "missing"]
    before: float
    now: float
    size: float


@dataclass
class EvaluationData(FiguresData):
    """Only pickles hold an evaluation."""

    level: float
    intervals_held: EstimateData | None
    within: float | None
    share_within: EstimateData | None
    unusual: EstimateData
    refit_error: EstimateData | None
    refit_helps: bool
    error_at_training: EstimateData | None
    has_worsened: bool
    periods: tuple[PeriodData, ...]
    shifts: tuple[ColumnShiftData, ...]
    held_out: Any
    model: ModelData

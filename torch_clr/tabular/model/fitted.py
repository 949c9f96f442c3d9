"""`Model`, the description of a fitted estimator that is saved, printed and applied to new tables."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from torch_clr.families import Family
from torch_clr.rules.columns import Value
from torch_clr.rules.rule_model import RuleModel
from torch_clr.stored.pickles import stored_part
from torch_clr.support.notices import ArgumentError
from torch_clr.support.objective_names import ObjectiveName
from torch_clr.tabular.coding.chunks import TargetReader, exposure_cells, read_exposure
from torch_clr.tabular.coding.coded import CodedCondition
from torch_clr.tabular.coding.kinds import OFTEN_UNLISTED
from torch_clr.tabular.coding.schema import Coding, Schema, columns_of
from torch_clr.tabular.model.domain import Domain, Located
from torch_clr.tabular.model.measures import Certificate, Contrast, Distribution, Figures, Stability
from torch_clr.tabular.model.parameters import SCALES, scale_of, with_objects
from torch_clr.tabular.model.profiles import LEVELS, ColumnProfile, is_new
from torch_clr.tabular.model.residuals import curvature, interval
from torch_clr.tabular.model.rules import Rule, Totals, applied, as_rule_model

CEILING_FACTOR = 1.5  # a ceiling is this multiple of the largest training target
_CLEARLY_WIDER = 1.5  # a row is unusual if what it lacks makes its 90% interval this many times as wide


def check_level(level: float) -> None:
    """Raise a ValueError unless the level of a prediction interval is in (0, 0.99]."""
    if not 0 < level <= 0.99:
        raise ValueError(f"level must be in (0, 0.99], got {level!r}")


@stored_part
@dataclass(frozen=True)
class Model(Schema):
    """A fitted model: a table's schema, the rules over it and their figures. Its `rule_model` makes the predictions.

    Attributes
    ----------
    target, target_spread : str, float
        The name of the target, and its standard deviation on the scale of the equations, or 1 if it has none there.
    rows, incomplete_rows : int
        The training rows of positive weight, and those of them with a missing cell in a usable column.
    rules : tuple of Rule
        The first that holds on a row predicts it, and `fallback` does if none holds.
    candidates : tuple of Rule
        The candidates for the first rule, best first.
    family : Family
    objective : ObjectiveName
        What the search looked for.
    searched : bool
        False if the condition was given.
    contrasts : tuple of Contrast
        The target and the columns in which the covered rows differ most from the rest.
    reading : dict, optional
        How the command line read the training file.
    rest : Rule, optional
        An equation of their own for the rows that no rule covers.
    uncovered : Totals, optional
        Sums over the training rows that no rule covers, under the equation that predicts them.
    covers_all : bool
        Whether the rules are segments that share out all the rows. The last of them then always holds.
    classes : tuple, optional
        A classifier's labels. Of two, the second is the event. With more, the family is the multinomial.
    exposure : str, optional
        The name of the exposure, if the fit had one. It is empty if the exposure had no name. If it is among the
        `names`, that column gives a new row's exposure.
    exposure_by_name : bool
        Whether the fit was given that name, and not values. The column then serves even if it is not among the `names`.
    ceiling : float, optional
        The most that any equation gives, on the link's scale and before the exposure.
    distributions : tuple of Distribution
        The histograms of the columns that the predictions read. A loaded model may lack them.
    profiles : tuple of ColumnProfile
        One for each column that the predictions read. A loaded model may lack them.
    """

    target: str
    target_spread: float
    rows: int
    incomplete_rows: int
    rules: tuple[Rule, ...]
    global_fit: Rule
    candidates: tuple[Rule, ...]
    figures: Figures | None
    notices: tuple[str, ...]
    family: Family = SCALES["linear"]
    objective: ObjectiveName = ObjectiveName.ERROR
    searched: bool = True
    stability: Stability | None = None
    certificate: Certificate | None = None
    contrasts: tuple[Contrast, ...] = ()
    reading: dict[str, Any] | None = None
    rest: Rule | None = None
    uncovered: Totals | None = None
    covers_all: bool = False
    classes: tuple[Value, ...] | None = None
    exposure: str | None = None
    ceiling: float | None = None
    distributions: tuple[Distribution, ...] = ()
    profiles: tuple[ColumnProfile, ...] = ()
    exposure_by_name: bool = False

    @property
    def scale(self) -> str:
        """The family as the argument `scale` names it: "log" for the lognormal, and otherwise "linear"."""
        return scale_of(self.family)

    @property
    def fallback(self) -> Rule:
        """The equation for the rows that no rule covers."""
        return self.rules[-1] if self.covers_all else self.rest or self.global_fit

    @property
    def in_conditions(self) -> set[str]:
        """The names of the columns that decide which rule holds."""
        return set().union(*(rule.condition.names for rule in self.rules))

    @cached_property
    def needed(self) -> tuple[str, ...]:
        """The names of the columns that a prediction reads, or that tell whether a row is unusual."""
        rules, used = (*self.rules, self.fallback), self.in_conditions
        places = {place for rule in rules for place in np.flatnonzero(rule.slopes).tolist()}
        for domain in filter(None, (rule.domain for rule in rules)):
            places, used = places | set(domain.places), used | set(domain.levels or ())
        used |= {self.predictors[place].column for place in places}
        return tuple(name for name in self.names if name in used)

    @property
    def conditions(self) -> list[CodedCondition]:
        """The condition of each rule on the coded table, with its terms as they are printed."""
        return [rule.condition.coded(self.all_columns) for rule in self.rules]

    @cached_property
    def rule_model(self) -> RuleModel:
        """The module that makes every prediction, from the coded table. It has a condition for each of `rules`."""
        return as_rule_model([*self.rules, self.fallback], self, family=self.family, ceiling=self.ceiling)

    @property
    def global_model(self) -> RuleModel:
        """The module that predicts every row by the global fit."""
        return as_rule_model([self.global_fit], self, family=self.family, ceiling=self.ceiling)

    @cached_property
    def scores(self) -> tuple["Model", ...]:
        """With several classes, a model of each class's score, whose softmax gives the probabilities. Otherwise ()."""
        return tuple(map(self.of_class, range(len(self.classes or ()) * self.family.has_classes)))

    def of_class(self, place: int) -> "Model":
        """Return a model of one output, which is the score of the class at this place in `classes`."""
        assert self.classes is not None
        return replace(
            self,
            target=self.family.link_text.format(self.classes[place]),
            rules=tuple(rule.of_class(place) for rule in self.rules),
            global_fit=self.global_fit.of_class(place),
            candidates=tuple(rule.of_class(place) for rule in self.candidates),
            figures=None,
            family=SCALES["linear"],
            classes=None,
        )

    @cached_property
    def readers(self) -> dict[str, np.ndarray]:
        """For each column that predictions read, an (R + 1,) mask of the rules whose rows' predictions depend on it.

        The last entry is for the rows that no rule covers. A column in a condition also counts for all later rules.
        """
        readers: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(len(self.rules) + 1, bool))
        for index, rule in enumerate((*self.rules, self.fallback)):
            for name in rule.condition.names:
                readers[name][index:] = True
            for place in np.flatnonzero(rule.slopes):
                readers[self.predictors[place].column][index] = True
        return dict(readers)

    @property
    def has_intervals(self) -> bool:
        """Whether the model gives prediction intervals: it has held-out figures, and its target is no label."""
        return self.figures is not None and not self.family.predicts_probabilities

    def coding(self, conditional: Collection[str]) -> Coding:
        """Return the coding whose `x` has the `conditional` columns, and any that the rules or the candidates read."""
        read = {*conditional, *self.in_conditions}.union(*(rule.condition.names for rule in self.candidates))
        columns = [column for column in self.columns if column.name in read] or self.columns[:1]
        return Coding(Schema(self.names, self.named, self.columns, self.predictors), columns_of(columns))

    def target_reader(self) -> TargetReader:
        """Return a reader for the targets of new rows, which knows the model's family and classes."""
        return TargetReader(self.family, None if self.classes is None else list(self.classes), is_fitted=True)

    def apply(self, table: Any, exposure: Any = None) -> tuple[np.ndarray, np.ndarray]:
        """Return the (N,) index of each row's rule (-1 if none holds), and the predictions in the target's units."""
        rows = self.read(table, exposure)
        return rows.rule, self.in_units(rows.value)

    def in_units(self, values: np.ndarray) -> np.ndarray:
        """Return values on the link's scale as predictions in the target's units."""
        return self.family.inverse_of_array(values)

    def probabilities(self, values: np.ndarray) -> np.ndarray:
        """Return the (N, T) probabilities of `classes`, from the (N,) log-odds of the event or from (N, T) scores."""
        return self.in_units(values if self.family.has_classes else np.column_stack([-values, values]))

    def likeliest(self, values: np.ndarray) -> np.ndarray:
        """Return the index in `classes` of each row's most probable label, from (N,) log-odds or (N, T) scores."""
        return values.argmax(1) if self.family.has_classes else (values > 0).astype(int)

    def read(self, table: Any, exposure: Any = None) -> Located:
        """Return a table's rows, coded and with the rules applied. `exposure` is as in `exposure_of`."""
        frame = self.align(table)
        exposure = self.exposure_of(frame, exposure)
        return self.locate(self.code(frame, self.needed), read_exposure(exposure, frame.index, self.family))

    def exposure_of(self, frame: pd.DataFrame, given: Any) -> Any:
        """Return the exposure of the frame's rows: the `given` values or column, or else the column of the fit.

        The result is None for a model without an exposure. One that can't find its exposure raises an error.
        """
        if given is not None or self.exposure is None:
            return exposure_cells(given, frame)
        if self.exposure and (self.exposure_by_name or self.exposure in self.names) and self.exposure in frame.columns:
            return frame[self.exposure]
        raise ArgumentError(
            "the model was fitted with an {exposure}, so give one here too. With 1, a prediction is a rate. For "
            "scikit-learn's scorers, keep the exposure as a column of X, and give `fit` that column's name"
        )

    def locate(self, cells: np.ndarray, exposure: np.ndarray | None = None) -> Located:
        """Return the rows of a coded table with the rules applied."""
        design = self.design(cells)
        rule, linear = applied(self.rule_model, cells, design)
        return Located(cells, design, rule, linear, linear if exposure is None else linear + np.log(exposure))

    def oddness(self, rows: Located) -> np.ndarray:
        """Return an (N,) score of how unlike the training rows each row is. Above 1 the row is unusual.

        A row is unusual if it lies outside its equation's `Domain`, if it has a missing cell or a new level where the
        training rows seldom did, or if its widening makes its prediction interval clearly wider.
        """
        lacks = np.zeros(len(rows.rule), bool)
        for profile, cells, is_read in self._profiled(rows):
            column = self.column(profile.column)
            lacks |= is_read & np.isnan(cells) & (column.missing <= OFTEN_UNLISTED * self.rows)
            lacks |= is_read & (cells < 0) & (column.categorical and column.unlisted <= OFTEN_UNLISTED)
        if self.profiles and self.has_intervals:
            radius = self.radii(rows.rule, rows.value - rows.linear, 0.9)
            lacks |= np.hypot(radius, self._widening(rows, 0.9)[0]) > _CLEARLY_WIDER * radius
        return np.maximum(self._outside_domain(rows), 2.0 * lacks)

    def radii(self, rule: np.ndarray, offset: np.ndarray, level: float) -> np.ndarray:
        """Return the (N,) half-widths of the prediction intervals at `level`, as deviance residuals, before widening.

        `rule` is the index of each row's rule, and `offset` the logarithm of its exposure. The result is NaN where
        `rule` is -1, and infinite where the rule had too few held-out rows for that level.
        """
        assert self.figures is not None
        figures, levels = self.figures, np.full(len(rule), level)
        if figures.exposure_levels:
            needed = [np.interp(level, (0, *LEVELS), (0, *each[1:])) for each in figures.exposure_levels]
            levels = np.interp(offset, [each[0] for each in figures.exposure_levels], needed)
        levels, places = np.unique(np.ceil(levels * 100 - 1e-9) / 100, return_inverse=True)
        # A band may need a level that the rule's rows can't vouch for. It then gets the highest that they can.
        radii = [[each.radius(min(own, max(level, len(each.radii) / 100))) for own in levels] for each in figures.rules]
        return np.array([*radii, [np.nan] * len(levels)])[rule, places] * figures.scale_at(np.exp(offset))

    def _profiled(self, rows: Located) -> Iterator[tuple[ColumnProfile, np.ndarray, np.ndarray]]:
        """Yield each column's profile, its (N,) coded cells, and the mask of the rows whose predictions read it."""
        for profile in self.profiles:
            if profile.column in self.readers:
                yield profile, rows.cells[:, self.place(profile.column)], self.readers[profile.column][rows.rule]

    def _widening(self, rows: Located, level: float) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's widening, as a deviance residual, and the mask of the rows that lack a cell or a level.

        A row lacks a level if the model does not know the row's own. Only the columns that the row's prediction reads
        count. Their widenings add up in full, since their errors may well go together. The widening for a new
        unit adds only as an independent error, since it was measured on units that were new in their other columns too.
        """
        (total, for_unit), lacks = np.zeros((2, len(rows.rule))), np.zeros(len(rows.rule), bool)
        for profile, cells, is_read in self._profiled(rows):
            if self.figures is not None and profile.column == self.figures.units and profile.new:
                for_unit = np.where(is_read, self._unit_widening(profile, rows, level), 0)
            else:
                total += np.where(is_read, profile.widening(self, cells, level), 0)
            lacks |= is_read & (np.isnan(cells) | is_new(self, profile.column, cells))
        total = np.hypot(total, for_unit)
        return np.where(total == 0, 0, total * np.sqrt(curvature(self.family, rows.value))), lacks

    def _unit_widening(self, profile: ColumnProfile, rows: Located, level: float) -> np.ndarray:
        """Return the widening for the column that names the units of a panel.

        A unit's number is only a name. So its distance from the known numbers counts only as far as it has moved the
        prediction.
        """
        place = self.place(profile.column)
        widening = replace(profile, ends=None).widening(self, rows.cells[:, place], level)
        if profile.ends is None:
            return widening
        cells = rows.cells.copy()
        cells[:, place] = cells[:, place].clip(*np.nextafter(profile.ends, (-np.inf, np.inf)))
        return widening + np.abs(rows.linear - self.locate(cells).linear)

    def _outside_domain(self, rows: Located) -> np.ndarray:
        """Return how far each row lies outside the `Domain` of its equation, in multiples of what is usual."""
        oddness = np.zeros(len(rows.rule))
        for index, rule in [*enumerate(self.rules), (-1, self.fallback)]:
            domain, own = rule.domain or Domain.of_magnitudes(self.predictors), rows.rule == index
            oddness[own] = domain.oddness(rows[own], rule.slopes, self, self.needed)
        return oddness if self.ceiling is None else oddness.clip(min=CEILING_FACTOR * (rows.linear >= self.ceiling))

    def bounds(self, rows: Located, level: float) -> np.ndarray:
        """Return the (N, 2) prediction intervals at `level`, in the target's units.

        An interval is NaN if no rule covers the row, or if the row needs a widening that was not measured. A
        classifier, or a model without held-out figures, raises a ValueError.
        """
        if self.family.predicts_probabilities:
            raise ValueError(f"a target of the {self.family.name} family is a label, so it has no prediction intervals")
        if self.figures is None:
            raise ValueError("prediction intervals come from held-out rows: fit with folds, such as folds=5")
        check_level(level)
        radius, (widening, lacks) = self.radii(rows.rule, rows.value - rows.linear, level), self._widening(rows, level)
        # The stand-in for what a row lacks may look odd beside its other cells, and the widening has allowed for that.
        times = np.where(lacks, 1, self._outside_domain(rows).clip(min=1))
        for_oddness = np.minimum(radius * times, radius + self._largest_miss(rows))
        return interval(self.family, rows.value, np.maximum(np.hypot(radius, widening), for_oddness))

    def _largest_miss(self, rows: Located) -> np.ndarray:
        """Return, as a deviance residual, how far each prediction could be from the targets of its rule's rows.

        That bounds the width of an odd row's interval. Oddness alone has no bound: a row is a thousand times as far out
        as is usual if a predictor hardly varied among the rule's rows.
        """
        miss = np.full(len(rows.rule), np.inf)
        for index, rule in enumerate(self.rules):
            if (domain := rule.domain) and domain.values and domain.constant is not None:
                own, half_range = rows.rule == index, (domain.values[1] - domain.values[0]) / 4
                miss[own] = np.abs(rows.linear[own] - domain.constant) + half_range
        return miss * np.sqrt(curvature(self.family, rows.value))

    @classmethod
    def _from_stored(cls, arguments: dict[str, Any]) -> "Model":
        return cls(**with_objects(arguments))

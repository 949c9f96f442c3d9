"""The base of the four estimators, with their methods to fit, measure, explain and save."""

import os
import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import reduce
from inspect import signature
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from torch_clr.equations import Equation
from torch_clr.explain.explanation import RuleExplanation, highest
from torch_clr.explain.rule_lists import rule_model_shapley
from torch_clr.families import Multinomial
from torch_clr.rows.source import own_cost
from torch_clr.rules.columns import Columns
from torch_clr.rules.condition import Condition, as_condition
from torch_clr.rules.literals import columns_read
from torch_clr.rules.named import Disjunction
from torch_clr.rules.parsing import mentioned_columns
from torch_clr.rules.rule_model import RuleModel
from torch_clr.support.checks import require_count
from torch_clr.support.notices import ArgumentError, FitWarning
from torch_clr.support.threads import few_threads
from torch_clr.tabular.coding.chunks import (
    Chunk,
    ChunkReader,
    FrameSource,
    TargetReader,
    as_frame,
    exposure_name,
    has_names,
    target_name,
)
from torch_clr.tabular.coding.coded import input_tensors
from torch_clr.tabular.coding.usable import named_columns, resolve_names
from torch_clr.tabular.effects import column_importances, effects_frame
from torch_clr.tabular.fitting.find_conditions import MIN_ROWS
from torch_clr.tabular.fitting.fit_model import fit_model
from torch_clr.tabular.fitting.training_table import TrainingTable
from torch_clr.tabular.model import saved
from torch_clr.tabular.model.fitted import Model, check_level
from torch_clr.tabular.model.measures import HeldOut
from torch_clr.tabular.model.parameters import Parameters, check_tolerance, is_splitter
from torch_clr.tabular.model.rules import Rule
from torch_clr.tabular.present.printed_equation import equation_text
from torch_clr.tabular.present.summary import Evaluation, summary_dict, summary_text
from torch_clr.tabular.sql import Sql, to_sql
from torch_clr.tabular.validation.new_rows import measure_new_rows


@dataclass(eq=False, repr=False, kw_only=True)
class RuleEstimator(BaseEstimator):
    """The base class of the four estimators. Each class is a dataclass whose fields are the arguments that it adds.

    Its methods raise `NotFittedError` before a fit, and a `ValueError` for a table that lacks a column which the model
    reads, or has a cell of the wrong kind.

    Attributes
    ----------
    rules_, global_fit_ : tuple of Rule, Rule
        The ordered list, and one equation for all rows. `predictor_names_` labels their coefficients.
    figures_, held_out_ : Figures, HeldOut
        The held-out figures and predictions, or None without `folds` or `confirm`. A saved model or a pickle
        keeps only the figures.
    notices_ : tuple of str
        What was set aside or fell short. `fit` also gives each as a `FitWarning`.
    coding_ : Coding
        `coding_.tensors(frame)` gives the `x` and `y` of `to_rule_model()`.
    model_ : Model
        All of the above with the description of the columns, as `save` writes it.
    n_features_in_, feature_names_in_ : int, (C,) array
    """

    # The class that opens a saved model, by whether that covers all rows and whether it has classes.
    _KINDS: ClassVar[dict[tuple[bool, bool], type["RuleEstimator"]]] = {}
    # Arguments that the class fixes.
    _FIXED: ClassVar[dict[str, Any]] = {}

    condition_on: Any = None
    regress_on: Any = None
    monotonic_cst: Any = None
    require: Any = None
    folds: Any = None
    confirm: float | None = None
    select: bool = True
    extrapolate: bool = False
    fitter: Equation | None = None
    max_predictors: int | None = None
    progress: bool = False
    random_state: int | np.random.RandomState | None = 0

    def __init_subclass__(cls, covers_all: bool | None = None, has_classes: bool = False, **others: Any) -> None:
        """Register a public estimator as the class that `load` returns for a model with these two properties."""
        super().__init_subclass__(**others)
        if covers_all is not None:
            cls._KINDS[covers_all, has_classes] = cls

    def fit(
        self, X: Any, y: Any, sample_weight: Any = None, *, groups: Any = None, time: Any = None, exposure: Any = None
    ) -> Self:
        """Fit a pandas or polars frame or an array X (N, C) to the target y (N,).

        Parameters
        ----------
        sample_weight : (N,), optional
            How much each row matters. On distinct rows of a few values, whole weights are frequencies.
        groups, time : (N,), optional
            The rows of a group are held out together. With times, which are numbers or dates, held-out rows are later
            than those that predict them.
        exposure : (N,) or column name, optional
            For counts and amounts, what each row's prediction is proportional to, such as its years of cover. If it is
            a column of X, then `predict` and the other methods read it there too, as scikit-learn's scorers need. A
            column that is given by name is no predictor, unless `condition_on`, `regress_on` or `condition` names it.

        Returns
        -------
        self

        Raises
        ------
        ValueError
            If arguments conflict or are out of range, or for a cell that can't be used, with its column and row.
        """
        parameters, splitter = self._checked(), self.folds if is_splitter(self.folds) else None
        targets = self._target_reader(parameters)
        rows = Chunk.read(as_frame(X), targets, y, sample_weight, groups, time, exposure, splitter)
        return self._fit(rows, targets, has_names(X), target_name(y), exposure, parameters, None)

    def fit_chunks(
        self,
        source: FrameSource,
        target: Any,
        *,
        sample_weight: Any = None,
        sample_rows: int = 50_000,
        groups: Any = None,
        time: Any = None,
        exposure: Any = None,
    ) -> Self:
        """Fit a table that is too large for memory, in at most four passes.

        Parameters
        ----------
        source : a function that returns an iterable of frames, or an iterable that can be read more than once
        target, sample_weight, groups, time, exposure : column names
            The time is also a predictor. For any other use of the columns of the groups, the time or the exposure, name
            them in `condition_on`, `regress_on` or `condition`. `predict` reads the exposure from its column.
        sample_rows : int
            The search and the held-out figures use a seeded sample of this size. The coverage and the slopes come from
            all rows, but for the slopes of monotonic columns and of several classes. A table that is no larger gives
            the result of `fit`.

        Returns
        -------
        self

        Raises
        ------
        ValueError
            As `fit` does, and if the source can't be read again or gives other rows then.
        """
        parameters = self._checked()
        require_count("sample_rows", sample_rows, least=MIN_ROWS)
        if is_splitter(self.folds) and not hasattr(self.folds, "split"):
            raise ValueError("fit_chunks folds a sample, so folds must be a number or a splitter, and not positions")
        given = {"target": target, "sample_weight": sample_weight, "groups": groups, "time": time, "exposure": exposure}
        roles = {role: str(name) for role, name in given.items() if name is not None or role == "target"}
        chosen = [*(parameters.condition_on or ()), *(parameters.regress_on or ())]
        chosen += mentioned_columns(parameters.condition or "", list(roles.values()))
        monotonic = self.monotonic_cst if isinstance(self.monotonic_cst, Mapping) else ()
        named = [*chosen, *monotonic, *(named_columns(self.require) or ())]
        targets, time, exposure = self._target_reader(parameters), roles.get("time"), roles.get("exposure")
        reader = ChunkReader(source, roles, named, targets, self.progress)
        rows = reader.sample(sample_rows, parameters.random_state)
        if is_splitter(self.folds):
            rows = replace(rows, relations=rows.relations.with_splitter(self.folds, rows.frame, rows.target))
        rest = None if len(rows) == reader.rows else reader
        barred = () if time is None or time in chosen else (time,)
        return self._fit(rows, targets, True, str(target), exposure, parameters, rest, barred)

    def covers(self, X: Any) -> np.ndarray:
        """Return whether a rule holds on each row: (N,) bool."""
        return self.segment_of(X) >= 0

    def segment_of(self, X: Any) -> np.ndarray:
        """Return the index in `rules_` of the first rule that holds on each row, or -1: (N,) int."""
        model = self._fitted()
        return model.locate(model.code(model.align(X), model.in_conditions)).rule

    def unusual(self, X: Any) -> np.ndarray:
        """Return whether each row, or its prediction, is unlike those that its equation was fitted on: (N,) bool."""
        model = self._fitted()
        return model.oddness(model.locate(model.code(model.align(X), model.needed))) > 1

    def evaluate(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        groups: Any = None,
        time: Any = None,
        exposure: Any = None,
        level: float = 0.9,
        within: float | None = None,
    ) -> Evaluation:
        """Measure the model on new labelled rows, and refit its coefficients there with standard errors.

        Parameters
        ----------
        groups, time : (N,), optional
            They cluster the standard errors and the intervals.
        level : float
            The level of the prediction intervals to check.
        within : float, optional
            A tolerance to check, by default the model's own.

        Returns
        -------
        Evaluation
        """
        model = self._fitted()
        check_tolerance(within, model.family)
        check_level(level)
        exposure = model.exposure_of(frame := model.align(X), exposure)
        rows = Chunk.read(frame, model.target_reader(), y, sample_weight, groups, time, exposure)
        with few_threads(rows.frame.size * rows.frame.shape[1]):
            figures, held_out = measure_new_rows(model, rows, level, within or self._parameters.within)
        return Evaluation(**vars(figures), held_out=held_out, model=model)

    def explain(self, X: Any, baseline: Any = None, *, label: Any = None) -> RuleExplanation[np.ndarray]:
        """Return exact Shapley values (N, C), split into the condition's part and the coefficients'.

        The values are on the scale of the equations, such as the logarithm or the log-odds, and for an exposure of 1.
        `baseline` is a table of one row or many. The default is the typical training row, which has each column's
        median or commonest category. With several classes, the values explain the score of the class `label`, or by
        default that of each row's most probable class.

        Raises
        ------
        ValueError
            If `label` is not one of three or more classes.
        """
        model = self._fitted()
        if label is not None and not (model.scores and label in (model.classes or ())):
            known = f"one of {model.classes}" if model.scores else "left out, unless there are three or more classes"
            raise ArgumentError("{label} must be {known}, got {got!r}", known=known, got=label)
        if baseline is None:
            background = np.array([[column.code(column.typical) for column in model.columns]])
        else:
            background = model.code(model.align(baseline), model.needed)
        coded = model.code(model.align(X), model.needed)
        rows, baselines = (input_tensors(cells, model.design(cells)) for cells in (coded, background))
        place = {name: place for place, name in enumerate(model.names)}
        players = [place[column.name] for column in model.columns], [place[each.column] for each in model.predictors]
        outputs = model.scores or [model]
        outputs = outputs if label is None else [outputs[(model.classes or ()).index(label)]]
        found = (rule_model_shapley(each.rule_model, rows, baselines, players, model.names).numpy() for each in outputs)
        return reduce(highest, found)

    def effects(self, X: Any = None) -> pd.DataFrame:
        """Return each column's whole effect in each segment. Under a log or logit link, this is a rating table.

        On the scale of the equations, a row's prediction is its segment's "(base)" plus the effect of each of its
        cells. A category is listed at every level, and a number at the values between which to interpolate.
        That is exact for slopes and bends, and for a logarithm it is right to 0.1% of a factor or of the target's
        standard deviation. If whole values have effects of their own, as months may, it is exact at whole numbers.

        Only values within the training range are listed. Past the first and the last, the effect stays as it is, unless
        lines such as "(each unit above, for the next 200)" give its slope there, band after band.

        Parameters
        ----------
        X : table, optional
            Each number is also listed at every value that it has here, so that these rows need no interpolation.

        Returns
        -------
        pandas.DataFrame
            The columns `segment`, `column`, `value` and `effect` and, under such a link, `factor`, which is the
            exponential of the effect. Segments are numbered as in the summary, so a row's is `segment_of(X) + 1`.
            The value of "(base)" names the cells at which the effects are 0. With several classes, a first column
            `class` says whose score an effect is on.
        """
        return effects_frame(self._fitted(), self._predicts_outside, X)

    @property
    def feature_importances_(self) -> np.ndarray:
        """How much each column of X moves the predictions, (C,), which scikit-learn's feature selectors read.

        It is the root mean square change on the equations' scale when the column is shuffled, through the conditions
        and the equations alike, as a share of the sum over all columns. The rows are drawn from the model's histograms.
        """
        if (model := self._fitted()).readers and not model.distributions:
            raise AttributeError("feature_importances_ needs the columns' histograms, and this model has none: refit")
        return column_importances(model)

    def equation(self, rule: Rule | None = None) -> str:
        """Return the equation of a rule, by default the first, with enough digits to reproduce `predict`.

        With several classes there is a line for the score of each.
        """
        return equation_text(self._fitted(), rule or self.rules_[0])

    def summary(self) -> str:
        """Return the rules, their figures and the verdict, as plain text."""
        return summary_text(self._fitted(), self._parameters_now)

    def to_dict(self) -> dict[str, Any]:
        """Return what `summary` says, and the candidates and notices, as values that `json.dumps` takes.

        The figures are under "held_out", the segments' common equation under "shared", and the tables of effects under
        "effects". "training_ranges" and "fences" give dates as days since 1970. A rule's "ratios" are the odds or rate
        ratios of its columns that have one plain term. A text that would name a label which the model does not use,
        such as the condition of another candidate, is None.
        """
        return summary_dict(self._fitted(), self._parameters_now)

    def to_sql(self, dialect: str = "sqlite") -> Sql:
        """Write the condition and the prediction as SQL.

        Parameters
        ----------
        dialect : {"sqlite", "duckdb", "postgres", "mysql", "spark", "bigquery", "snowflake"}

        Returns
        -------
        Sql

        Raises
        ------
        ValueError
            If the dialect could not give the same result on every row. The message names the column or the family at
            fault.
        """
        return to_sql(self._fitted(), self._predicts_outside, dialect)

    def to_rule_model(self) -> RuleModel:
        """Return a copy of the model as a module to serve or to train further, on `coding_.tensors(frame)`."""
        model, coding = self._fitted(), self.coding_
        # The last of the segments always holds, so it is the equation for the other rows.
        own, count = model.rule_model, len(model.rules) - model.covers_all
        conditions = [rule.condition.on(coding.columns) for rule in model.rules[:count]]
        limits = None if own.limits is None else own.limits[: count + 1]
        settings: dict[str, Any] = {"columns": coding.columns, "predictor_names": coding.predictor_names}
        settings |= {"ceiling": model.ceiling, "needs_exposure": model.exposure is not None}
        settings["cost"] = own_cost(self._parameters.fitter, model.family)
        return RuleModel(conditions, own.weights[: count + 1], model.family, limits, **settings)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model as JSON. An existing file is replaced only once the new one is whole.

        Raises
        ------
        ValueError
            For a family, a fitter or a label that JSON can't hold. Such an estimator can still be pickled.
        """
        saved.save(path, model=self._fitted(), parameters=self._parameters_now)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a file that `save` wrote.

        Returns
        -------
        estimator
            Of the kind that was saved.

        Raises
        ------
        ValueError
            If the file is damaged, or comes from a newer version.
        """
        parameters, model = saved.load(path)
        kind: Any = cls._KINDS[model.covers_all, model.classes is not None]
        kind = cls if issubclass(cls, kind) else kind
        taken = signature(kind).parameters
        estimator = kind(**{name: value for name, value in parameters.arguments().items() if name in taken})
        if model.classes and len(model.classes) == 2:
            first, second = ((isinstance(label, str), label) for label in model.classes)
            estimator.event = None if first < second else model.classes[1]
        return estimator._adopt(parameters, model)

    def _stored_fit(self) -> dict[str, Any] | None:
        """Return the parameters and the model for a pickle, or None before a fit. No held-out row is included."""
        return {"parameters": self._parameters, "model": self.model_} if hasattr(self, "model_") else None

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _repr_html_(self) -> str:
        """In a notebook, show the rules once there are any."""
        from torch_clr.tabular.present.notebook import notebook_html

        return notebook_html(self)

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        return {"text/plain": repr(self), "text/html": self._repr_html_()}

    @property
    def _parameters_now(self) -> Parameters:
        """The parameters of the fit, with the current value of `outside`, which may be changed after the fit."""
        return replace(self._parameters, outside=getattr(self, "outside", "global"))

    @property
    def _predicts_outside(self) -> bool:
        return getattr(self, "outside", None) != "nan"

    def _fitted(self) -> Model:
        """Return the fitted `Model`, or raise `NotFittedError`."""
        check_is_fitted(self, "model_")
        return self.model_

    def _checked(self) -> Parameters:
        """Return the constructor's arguments as `Parameters`, or raise a ValueError for a bad one."""
        return Parameters.checked(self.get_params(deep=False) | self._FIXED)

    def _target_reader(self, parameters: Parameters) -> TargetReader:
        return TargetReader(parameters.family)

    def _fit(
        self,
        rows: Chunk,
        targets: TargetReader,
        named: bool,
        target: str,
        exposure: Any,
        parameters: Parameters,
        rest: ChunkReader | None,
        not_in_conditions: Collection[str] = (),
    ) -> Self:
        """Fit the `rows` that `fit` or `fit_chunks` has read, set the fitted attributes, and warn of the notices.

        `targets` is the reader that coded the target. `named` says whether the table's columns had names, `target` is
        the target's name, and `exposure` is as the user gave it. If `rows` are a sample, `rest` reads the whole table.
        The columns in `not_in_conditions` may enter only the equations.
        """
        rows = replace(rows, target=targets.in_final_order(rows.target, rows.weight))
        classes = None if targets.classes is None else tuple(targets.classes)
        parameters = replace(parameters, family=Multinomial()) if len(classes or ()) > 2 else parameters
        parameters = parameters.with_constraints(self.monotonic_cst, self.require, list(rows.frame.columns))
        if rows.relations.roles is not None:
            parameters = replace(parameters, folds=max(rows.relations.roles.shape[1], 2))
        if isinstance(condition := getattr(self, "condition", None), Condition | Disjunction):
            parameters = replace(parameters, condition=_condition_text(condition, list(rows.frame.columns), named))
        with few_threads(rows.frame.size * rows.frame.shape[1]):
            table = TrainingTable(rows, named, target, parameters, not_in_conditions, classes)
            model, held_out = fit_model(table, self.progress, rest)
        model = replace(model, exposure=exposure_name(exposure, rows), exposure_by_name=isinstance(exposure, str))
        self._adopt(parameters, model, held_out)
        for notice in self.notices_:
            warnings.warn(notice, FitWarning, stacklevel=3)
        return self

    def _adopt(self, parameters: Parameters, model: Model, held_out: HeldOut | None = None) -> Self:
        """Set the fitted attributes from a model, after a fit or a load, and return the estimator."""
        self._parameters, self.model_, self.held_out_ = parameters, model, held_out
        conditional = resolve_names(parameters.condition_on, "condition_on", list(model.names))
        self.coding_ = model.coding(model.names if conditional is None else conditional)
        self.rules_, (self.global_fit_,) = self._callable(model.rules), self._callable((model.global_fit,))
        self.figures_, self.notices_ = model.figures, model.notices
        self.predictor_names_ = np.array(model.labels, dtype=object)
        self.n_features_in_ = len(model.names)
        if model.named:
            self.feature_names_in_ = np.array(model.names, dtype=object)
        elif hasattr(self, "feature_names_in_"):
            del self.feature_names_in_
        return self

    def _callable(self, rules: tuple[Rule, ...]) -> tuple[Rule, ...]:
        """Return the rules with conditions that can be called on a frame."""
        return tuple(replace(rule, condition=self.coding_.attach(rule.condition)) for rule in rules)


def _condition_text(condition: Condition | Disjunction, names: list[str], named: bool) -> str:
    """Return a condition as text over a table's column `names`.

    Columns are matched by position if the condition has no names, or if the table had none of its own (`named`).
    """
    if isinstance(condition, Disjunction) and condition.names <= set(names):
        return str(condition)
    own = as_condition(condition, None) if condition.columns is not None else condition
    if isinstance(own, Disjunction) or (own.columns is not None and own.columns.are_named and named):
        return str(own)
    if len(names) < (needed := max(columns_read(own.terms), default=0) + 1):
        raise ValueError(f"the condition `{own}` reads {needed} columns by position, and the table has {len(names)}")
    return own.bound_to(own.columns or Columns.boolean(needed)).format(names)

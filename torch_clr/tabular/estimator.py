"""The scikit-learn estimator."""

import copy
import html
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import MISSING, fields, replace
from functools import cache
from typing import Any, Literal, Self

import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils.validation import check_is_fitted
from threadpoolctl import ThreadpoolController

from torch_clr.explain.explanation import RuleExplanation
from torch_clr.logic.parsing import mentioned_columns
from torch_clr.support.checks import require_count
from torch_clr.support.notices import FitWarning
from torch_clr.support.threads import threads_for
from torch_clr.tabular.coding.chunks import Chunk, ChunkReader, Roles, Source
from torch_clr.tabular.coding.frames import as_frame, has_names, target_name
from torch_clr.tabular.coding.usable import resolve_names
from torch_clr.tabular.evaluation import Evaluation, evaluate
from torch_clr.tabular.fitting import fit_model
from torch_clr.tabular.model import saved
from torch_clr.tabular.model.attribution import explain_rows
from torch_clr.tabular.model.fitted import Model, check_level
from torch_clr.tabular.model.measures import HeldOut
from torch_clr.tabular.model.rule_list import MIN_ROWS
from torch_clr.tabular.model.rules import Rule, coded_terms
from torch_clr.tabular.model.served import ServedRules
from torch_clr.tabular.model.sql import Sql, to_sql
from torch_clr.tabular.parameters import Parameters, check_tolerance, is_splitter
from torch_clr.tabular.present.summary import equation_text, summary_dict, summary_text
from torch_clr.tabular.segment import Segment


class ConditionalRegressor(RegressorMixin, BaseEstimator):
    """Find a readable condition that covers `mu` of a table, and the linear model that fits well there.

    Parameters
    ----------
    mu : float in (0, 1]
        The least share of the rows, or of their weight, that the condition must cover.
    condition_on : list of column names, optional
        The columns that the condition may use. The default is all usable ones.
    regress_on : list of column names, optional
        The columns of the linear model, categories included. The default is the numeric ones.
    k, max_terms : int
        The condition is an OR of at most `max_terms` terms, each an AND of at most `k` literals.
    n_segments : int
        Search again on the rows that are left, for an ordered list of this many rules. Each covers `mu` of the table.
    outside : {"global", "nan"}
        What `predict` gives where no rule holds: the global least-squares fit, or NaN.
    folds : int or scikit-learn splitter, optional
        Repeat the search without each fold, for `figures_` and `predict_interval`.
    curve : bool or list of float
        Also measure the held-out error at other coverages. It needs `folds`.
    confirm : float in (0, 1), optional
        Keep this share of the rows back from the search. They then give `figures_`, with valid standard errors.
    resamples : int, optional
        Repeat the search on this many resamples, for `stability_`.
    scale : {"linear", "log"}
        With "log" the equations give the target's logarithm, so errors are relative and the prediction is a median.
    objective : {"error", "gain"}
        Look for the rows with the least error, or for those that gain most from an equation of their own.
    max_predictors : int, optional
        The most slopes in an equation.
    within, reliability, confidence : float, optional
        In place of `mu`, ask for the widest rule that predicts `reliability` of new covered rows to `within` this
        much. On the log scale `within` is a share of the actual value. `certificate_` says whether one was found.
    condition : str, optional
        A condition of one's own, as the estimator prints them, in place of the search.
    solver : {"native", "cvxpylayers"}
        The back end of the semidefinite programs.
    progress : bool
        Show progress bars on standard error.
    random_state : int, RandomState or None

    Attributes
    ----------
    condition_, coef_, intercept_ : Disjunction, (d,) array, float
        The first rule. `str` prints the condition, and `predictor_names_` labels the coefficients.
    rules_, candidates_, global_fit_ : tuple of Rule, tuple of Rule, Rule
        The ordered list; the contenders for its first place, best first; and least squares on all rows.
    figures_, held_out_ : Figures, HeldOut
        The held-out figures and predictions, or None without `folds` or `confirm`. A saved model keeps the figures.
    stability_, certificate_ : Stability, Certificate
        None without `resamples`, and without `within`.
    notices_ : tuple of str
        What was set aside or fell short. `fit` also gives each as a `FitWarning`.
    model_ : Model
        All of the above with the description of the columns, as `save` writes it.
    n_features_in_, feature_names_in_ : int, (C,) array

    Examples
    --------
    >>> import numpy as np
    >>> x = np.linspace(-1, 1, 201)[:, None]
    >>> estimator = ConditionalRegressor(mu=0.4).fit(x, np.where(x > 0, 2 * x, np.cos(40 * x))[:, 0])
    >>> estimator.covers([[-0.5], [0.5]]), estimator.coef_.round(3)
    (array([False,  True]), array([2.]))
    """

    def __init__(
        self,
        mu: float = 0.5,
        *,
        condition_on: Any = None,
        regress_on: Any = None,
        k: int = 3,
        max_terms: int = 4,
        n_segments: int = 1,
        outside: Literal["global", "nan"] = "global",
        folds: Any = None,
        curve: bool | list[float] = False,
        confirm: float | None = None,
        resamples: int | None = None,
        scale: Literal["linear", "log"] = "linear",
        objective: Literal["error", "gain"] = "error",
        max_predictors: int | None = None,
        within: float | None = None,
        reliability: float | None = None,
        confidence: float = 0.95,
        condition: str | None = None,
        solver: str = "native",
        progress: bool = False,
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        self.mu = mu
        self.condition_on = condition_on
        self.regress_on = regress_on
        self.k = k
        self.max_terms = max_terms
        self.n_segments = n_segments
        self.outside = outside
        self.folds = folds
        self.curve = curve
        self.confirm = confirm
        self.resamples = resamples
        self.scale = scale
        self.objective = objective
        self.max_predictors = max_predictors
        self.within = within
        self.reliability = reliability
        self.confidence = confidence
        self.condition = condition
        self.solver = solver
        self.progress = progress
        self.random_state = random_state

    def fit(self, X: Any, y: Any, sample_weight: Any = None, *, groups: Any = None, time: Any = None) -> Self:
        """Fit a pandas or polars frame or an array X (N, C) to the target y (N,). A weight of 2 acts as two rows.

        With `groups` (N,), the rows of a group are held out together. With `time` (N,), of numbers or dates, held-out
        rows are later than those that predict them.
        """
        parameters = Parameters.checked(self.get_params())
        splitter = self.folds if is_splitter(self.folds) else None
        rows = Chunk.read(as_frame(X), y, sample_weight, parameters.scale, groups, time, splitter)
        return self._fit(rows, has_names(X), target_name(y), parameters, None)._warn()

    def fit_chunks(
        self,
        source: Source,
        target: Any,
        *,
        sample_weight: Any = None,
        sample_rows: int = 50_000,
        groups: Any = None,
        time: Any = None,
    ) -> Self:
        """Fit a table that is too large for memory, in at most four passes.

        Parameters
        ----------
        source : a function that returns an iterable of frames, or an iterable that can be read more than once
        target, sample_weight, groups, time : column names
            The rule uses the last two only if `condition_on`, `regress_on` or `condition` names them.
        sample_rows : int
            The search and the held-out figures use a seeded sample of this size. The equations and the coverage come
            from all rows. A table that is no larger gives the result of `fit`.
        """
        parameters = Parameters.checked(self.get_params())
        require_count("sample_rows", sample_rows, least=MIN_ROWS)
        if is_splitter(self.folds) and not hasattr(self.folds, "split"):
            raise ValueError("fit_chunks folds a sample, so folds must be a number or a splitter, and not positions")
        weight, groups, time = (None if name is None else str(name) for name in (sample_weight, groups, time))
        named = [*(parameters.condition_on or ()), *(parameters.regress_on or ())]
        named += mentioned_columns(parameters.condition or "", [name for name in (groups, time) if name])
        reader = ChunkReader(source, Roles(str(target), weight, groups, time, named), parameters.scale, self.progress)
        rows = reader.sample(sample_rows, parameters.random_state)
        if is_splitter(self.folds):
            rows = replace(rows, relations=rows.relations.with_splitter(self.folds, rows.frame, rows.target))
        return self._fit(rows, True, str(target), parameters, None if len(rows) == reader.rows else reader)._warn()

    def covers(self, X: Any) -> np.ndarray:
        """Whether a rule holds on each row: (N,) bool."""
        return self.segment_of(X) >= 0

    def segment_of(self, X: Any) -> np.ndarray:
        """The index in `rules_` of the first rule that holds on each row, or -1: (N,) int."""
        return self._fitted().match(X)

    def predict(self, X: Any) -> np.ndarray:
        """The prediction for each row, (N,). The columns of a frame are matched by name."""
        match, prediction = self._fitted().apply(X)
        return np.where(match < 0, np.nan, prediction) if self.outside == "nan" else prediction

    def predict_interval(self, X: Any, level: float = 0.9) -> np.ndarray:
        """Bounds (N, 2) that hold the target of `level` of new covered rows. They are NaN on the other rows.

        An `unusual` row's bounds are as many times wider as it lies beyond what is usual.
        """
        model = self._fitted()
        return model.in_units(model.bounds(*model.locate(X), level))

    def unusual(self, X: Any) -> np.ndarray:
        """Whether each row is covered, and yet unlike those that its equation was fitted on: (N,) bool."""
        model = self._fitted()
        return model.oddness(*model.locate(X)) > 1

    def cover_frequency(self, X: Any) -> np.ndarray:
        """The share of the resamples whose rule covers each row, (N,). It needs a fit with `resamples`."""
        model = self._fitted()
        if model.stability is None:
            raise ValueError("how often a row is covered comes from resamples: fit with them, such as resamples=50")
        coded = model.code(model.align(X), model.stability.columns)
        segments = (Segment(coded_terms(each, model), np.empty(0), 0.0) for each in model.stability.conditions)
        return np.mean([segment.covers(coded) for segment in segments], axis=0)

    def evaluate(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        groups: Any = None,
        time: Any = None,
        level: float = 0.9,
        within: float | None = None,
    ) -> Evaluation:
        """Measure the model on new labelled rows, and refit its coefficients there with standard errors.

        `groups` or `time` (N,) cluster the standard errors and the intervals. `level` is that of the prediction
        intervals to check, and `within` a tolerance to check, by default the model's own.
        """
        model = self._fitted()
        check_tolerance(within, model.scale)
        check_level(level)
        rows = Chunk.read(model.align(X), y, sample_weight, model.scale, groups, time)
        with _few_threads(rows):
            return evaluate(model, rows, level, within or self._parameters.within)

    def explain(self, X: Any, baseline: Any = None) -> RuleExplanation[np.ndarray]:
        """Exact Shapley values (N, C) of the predictions, split into the condition's part and the coefficients'.

        `baseline` is a table of one row or many. The default is the typical training row, which has each column's
        median or commonest category. A row that no rule covers is explained through the global fit. On the log
        scale the values add up to the logarithm of the prediction.
        """
        return explain_rows(self._fitted(), X, baseline)

    def with_candidate(self, index: int) -> Self:
        """A copy whose only rule is `candidates_[index]`. The held-out figures don't speak for it, so it has none."""
        model = self._fitted()
        if not -len(model.candidates) <= index < len(model.candidates):
            raise IndexError(f"there are {len(model.candidates)} candidates, counted from 0, got {index}")
        chosen = replace(
            model, rules=(model.candidates[index],), figures=None, stability=None, certificate=None, contrasts=()
        )
        return copy.copy(self)._adopt(self._parameters, chosen, None)

    def equation(self, rule: Rule | None = None) -> str:
        """The equation of a rule, by default the first, with enough digits to reproduce `predict`."""
        return equation_text(self._fitted(), rule or self.rules_[0])

    def summary(self) -> str:
        """The rules, their figures and the verdict, as plain text."""
        return summary_text(self._fitted(), global_outside=self.outside != "nan")

    def to_dict(self) -> dict[str, Any]:
        """What `summary` says, and the candidates and notices, as values that `json.dumps` takes."""
        return summary_dict(self._fitted(), self._parameters.mu)

    def to_sql(self, dialect: str = "sqlite") -> Sql:
        """The condition and the prediction as SQL: sqlite, duckdb, postgres, mysql, spark, bigquery or snowflake."""
        return to_sql(self._fitted(), global_outside=self.outside != "nan", dialect=dialect)

    def to_module(self) -> ServedRules:
        """A module to serve or to train further. `module(*module.coding.tensors(X))` gives `predict` and `covers`."""
        model = self._fitted()
        named = resolve_names(self._parameters.condition_on, "condition_on", list(model.names))
        return ServedRules(
            model, {*(model.names if named is None else named), *model.in_conditions}, self.outside != "nan"
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model as JSON. An existing file is replaced only once the new one is whole."""
        model = self._fitted()
        saved.save(path, replace(self._parameters, outside=self.outside), model)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a file that `save` wrote. A damaged one, or one from a newer version, raises a ValueError."""
        parameters, model = saved.load(path)
        return cls(**parameters.arguments())._adopt(parameters, model, None)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle of an earlier release lacks the later arguments and attributes."""
        later = {field.name: field.default for field in fields(Parameters) if field.default is not MISSING}
        super().__setstate__(later | ({"stability_": None, "certificate_": None} if "model_" in state else {}) | state)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _repr_html_(self) -> str:
        """In a notebook, show the rule once there is one."""
        text = f"{self!r}\n\n{self.summary()}" if hasattr(self, "model_") else repr(self)
        return f"<pre>{html.escape(text)}</pre>"

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        return {"text/plain": repr(self), "text/html": self._repr_html_()}

    def _fitted(self) -> Model:
        check_is_fitted(self, "model_")
        return self.model_

    def _fit(self, rows: Chunk, named: bool, target: str, parameters: Parameters, rest: ChunkReader | None) -> Self:
        if rows.relations.roles is not None:
            parameters = replace(parameters, folds=max(rows.relations.roles.shape[1], 2))
        with _few_threads(rows):
            return self._adopt(parameters, *fit_model(rows, named, target, parameters, self.progress, rest))

    def _adopt(self, parameters: Parameters, model: Model, held_out: HeldOut | None) -> Self:
        self._parameters, self.model_, self.held_out_ = parameters, model, held_out
        self.rules_, self.candidates_, self.global_fit_ = model.rules, model.candidates, model.global_fit
        self.figures_, self.notices_ = model.figures, model.notices
        self.stability_, self.certificate_ = model.stability, model.certificate
        first = model.rules[0]
        self.condition_, self.coef_, self.intercept_ = first.condition, np.array(first.coef), first.intercept
        self.predictor_names_ = np.array([predictor.label for predictor in model.predictors], dtype=object)
        self.n_features_in_ = len(model.names)
        if model.named:
            self.feature_names_in_ = np.array(model.names, dtype=object)
        elif hasattr(self, "feature_names_in_"):
            del self.feature_names_in_
        return self

    def _warn(self) -> Self:
        for notice in self.notices_:
            warnings.warn(notice, FitWarning, stacklevel=3)
        return self


@contextmanager
def _few_threads(rows: Chunk) -> Iterator[None]:
    """Idle threads spin, and slow other programs. NumPy's work here is always too small to gain from them."""
    with _thread_pools().limit(limits=1, user_api="blas"), threads_for(rows.frame.size * rows.frame.shape[1]):
        yield


_thread_pools = cache(ThreadpoolController)

"""The scikit-learn estimator."""

import copy
import html
import os
import warnings
from dataclasses import replace
from typing import Any, Literal, Self

import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils.validation import check_is_fitted

from torch_clr.explain.explanation import RuleExplanation
from torch_clr.support.checks import require_count
from torch_clr.support.notices import FitWarning
from torch_clr.tabular.coding.chunks import Chunk, ChunkReader, Source
from torch_clr.tabular.coding.frames import as_frame, has_names, target_name
from torch_clr.tabular.fitting import fit_model
from torch_clr.tabular.model import saved
from torch_clr.tabular.model.attribution import explain_rows
from torch_clr.tabular.model.fitted import Model
from torch_clr.tabular.model.measures import HeldOut
from torch_clr.tabular.model.rule_list import MIN_ROWS
from torch_clr.tabular.model.rules import Rule
from torch_clr.tabular.model.sql import Sql, to_sql
from torch_clr.tabular.parameters import Parameters
from torch_clr.tabular.present.summary import equation_text, summary_dict, summary_text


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
    folds : int, optional
        Repeat the search without each of this many folds, for `figures_` and `predict_interval`.
    curve : bool or list of float
        Also measure the held-out error at other coverages. It needs `folds`.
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
        The cross-fitted figures and predictions, or None without `folds`. A saved model keeps only the figures.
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
        folds: int | None = None,
        curve: bool | list[float] = False,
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
        self.solver = solver
        self.progress = progress
        self.random_state = random_state

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit a pandas or polars frame or an array X (N, C) to the target y (N,). A weight of 2 acts as two rows."""
        parameters = Parameters.checked(self.get_params())
        rows = Chunk.read(as_frame(X), y, sample_weight)
        model, held_out = fit_model(rows, has_names(X), target_name(y), parameters, self.progress)
        return self._adopt(parameters, model, held_out)._warn()

    def fit_chunks(self, source: Source, target: Any, *, sample_weight: Any = None, sample_rows: int = 50_000) -> Self:
        """Fit a table that is too large for memory, in at most four passes.

        Parameters
        ----------
        source : a function that returns an iterable of frames, or an iterable that can be read more than once
        target, sample_weight : column names
        sample_rows : int
            The search and the held-out figures use a seeded sample of this size. The equations and the coverage come
            from all rows. A table that is no larger gives the result of `fit`.
        """
        parameters = Parameters.checked(self.get_params())
        require_count("sample_rows", sample_rows, least=MIN_ROWS)
        reader = ChunkReader(source, target, sample_weight, self.progress)
        sample = reader.sample(sample_rows, parameters.random_state)
        rest = None if len(sample) == reader.rows else reader
        model, held_out = fit_model(sample, True, reader.target, parameters, self.progress, rest)
        return self._adopt(parameters, model, held_out)._warn()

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
        """Bounds (N, 2) that hold the target of `level` of new covered rows. They are NaN on the other rows."""
        model = self._fitted()
        if model.figures is None:
            raise ValueError("prediction intervals come from held-out rows: fit with folds, such as folds=5")
        if not 0 < level <= 0.99:
            raise ValueError(f"level must be in (0, 0.99], got {level!r}")
        match, prediction = model.apply(X)
        radius = np.array([*(rule.radius(level) for rule in model.figures.rules), np.nan])[match]
        return np.column_stack([prediction - radius, prediction + radius])

    def explain(self, X: Any, baseline: Any = None) -> RuleExplanation[np.ndarray]:
        """Exact Shapley values (N, C) of the predictions, split into the condition's part and the coefficients'.

        `baseline` is a table of one row or many. The default is the typical training row, which has each column's
        median or commonest category. A row that no rule covers is explained through the global fit.
        """
        return explain_rows(self._fitted(), X, baseline)

    def with_candidate(self, index: int) -> Self:
        """A copy whose only rule is `candidates_[index]`. The held-out figures don't speak for it, so it has none."""
        model = self._fitted()
        if not -len(model.candidates) <= index < len(model.candidates):
            raise IndexError(f"there are {len(model.candidates)} candidates, counted from 0, got {index}")
        chosen = replace(model, rules=(model.candidates[index],), figures=None)
        return copy.copy(self)._adopt(self._parameters, chosen, None)

    def equation(self, rule: Rule | None = None) -> str:
        """The equation of a rule, by default the first, with enough digits to reproduce `predict`."""
        return equation_text(self._fitted(), rule or self.rules_[0])

    def summary(self) -> str:
        """The rules, their figures and the verdict, as plain text."""
        return summary_text(self._fitted())

    def to_dict(self) -> dict[str, Any]:
        """What `summary` says, and the candidates and notices, as values that `json.dumps` takes."""
        return summary_dict(self._fitted(), self._parameters.mu)

    def to_sql(self, dialect: str = "sqlite") -> Sql:
        """The condition and the prediction as SQL: sqlite, duckdb, postgres, mysql, spark, bigquery or snowflake."""
        return to_sql(self._fitted(), global_outside=self.outside != "nan", dialect=dialect)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model as JSON. An existing file is replaced only once the new one is whole."""
        model = self._fitted()
        saved.save(path, replace(self._parameters, outside=self.outside), model)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a file that `save` wrote. A damaged one, or one from a newer version, raises a ValueError."""
        parameters, model = saved.load(path)
        return cls(**parameters.arguments())._adopt(parameters, model, None)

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

    def _adopt(self, parameters: Parameters, model: Model, held_out: HeldOut | None) -> Self:
        self._parameters, self.model_, self.held_out_ = parameters, model, held_out
        self.rules_, self.candidates_, self.global_fit_ = model.rules, model.candidates, model.global_fit
        self.figures_, self.notices_ = model.figures, model.notices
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

"""The estimators of one rule, which find the rows where an equation fits well or differs from the other rows'."""

import copy
import inspect
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Literal, Self

import numpy as np

from torch_clr.rules.condition import Condition
from torch_clr.rules.named import Disjunction
from torch_clr.stored.pickles import public
from torch_clr.tabular.estimators.predicting import RuleClassifier, RuleRegressor
from torch_clr.tabular.estimators.rule_estimator import RuleEstimator
from torch_clr.tabular.model.fitted import Model
from torch_clr.tabular.model.measures import HeldOut
from torch_clr.tabular.model.parameters import Parameters
from torch_clr.tabular.model.served import ServedRules


@dataclass(eq=False, repr=False)
class OneRuleEstimator(RuleEstimator):
    """An estimator whose rules cover a share of the rows.

    Attributes
    ----------
    condition_, intercept_ : Disjunction, float
        With `coef_`, the first rule. The condition prints, can be called on a frame, and is accepted wherever a
        `Condition` is.
    candidates_ : tuple of Rule
        The candidates for the first rule, best first.
    stability_, certificate_ : Stability, Certificate
        The first is None without `resamples`, and the second without `within`.
    """

    mu: float = 0.5
    _: KW_ONLY
    k: int = 3
    max_terms: int = 4
    n_segments: int = 1
    outside: Literal["global", "rest", "nan"] = "rest"
    curve: bool | list[float] = False
    resamples: int | None = None
    objective: Literal["error", "gain"] = "error"
    condition: str | Condition | Disjunction | None = None
    solver: str = "native"

    @property
    def coef_(self) -> np.ndarray:
        """The first rule's coefficients, (d,): one for each of `predictor_names_`, and not one for each column of X.

        scikit-learn's feature selectors would take them for the columns', and prefer them to `feature_importances_`.
        So this attribute is hidden from those selectors alone.
        """
        self._fitted()
        caller = getattr(inspect.currentframe(), "f_back", None)
        if caller is not None and caller.f_globals.get("__name__", "").startswith("sklearn.feature_selection"):
            raise AttributeError("coef_ has an entry for each predictor, and not each column: use feature_importances_")
        return np.array(self.rules_[0].coef)

    def cover_frequency(self, X: Any) -> np.ndarray:
        """Return the share of the resamples whose rule covers each row, (N,).

        It raises a `ValueError` if the fit had no `resamples`.
        """
        model = self._fitted()
        if model.stability is None:
            raise ValueError("how often a row is covered comes from resamples: fit with them, such as resamples=50")
        coded = model.code(model.align(X), model.stability.columns)
        return np.mean([each.on(model.all_columns)(coded) for each in model.stability.conditions], axis=0)

    def with_candidate(self, index: int) -> Self:
        """Return a copy whose only rule is `candidates_[index]`. It has no held-out figures, and no "rest" equation.

        Raises
        ------
        IndexError
            If there is no such candidate.
        """
        model = self._fitted()
        if not -len(model.candidates) <= index < len(model.candidates):
            raise IndexError(f"there are {len(model.candidates)} candidates, counted from 0, got {index}")
        chosen = replace(
            model, rules=(model.candidates[index],), rest=None, uncovered=None, contrasts=(), distributions=()
        )
        chosen, other = replace(chosen, figures=None, stability=None, certificate=None), copy.copy(self)
        other.outside = "global" if self._predicts_outside else "nan"
        return other._adopt(replace(self._parameters, outside=other.outside), chosen)

    def to_module(self) -> ServedRules:
        """Return a module for which `module(*module.coding.tensors(X))` gives the pair of `predict` and `covers`.

        `to_rule_model` gives a `RuleModel`, which can do more.
        """
        return ServedRules(self.to_rule_model(), self.coding_, self._predicts_outside)

    def _fitted(self) -> Model:
        """Return the model as the current `outside` needs it: "global" drops the uncovered rows' own equation.

        Asking for "rest" after a fit that had another `outside` raises a ValueError.
        """
        model = super()._fitted()
        if self.outside == "rest" and model.rest is None and self._parameters.outside != "rest":
            raise ValueError(f"the fit had outside={self._parameters.outside!r}: fit again for 'rest'")
        if self.outside != "global" or model.rest is None:
            return model
        figures = model.figures and replace(model.figures, rest=None, error_all=None, calibration=(), by_column=())
        return replace(model, rest=None, uncovered=None, figures=figures)

    def _adopt(self, parameters: Parameters, model: Model, held_out: HeldOut | None = None) -> Self:
        super()._adopt(parameters, model, held_out)
        self.candidates_, first = self._callable(model.candidates), self.rules_[0]
        self.stability_, self.certificate_ = model.stability, model.certificate
        self.condition_, self.intercept_ = first.condition, first.intercept
        return self


@public("torch_clr")
@dataclass(eq=False, repr=False, kw_only=True)
class ConditionalRegressor(OneRuleEstimator, RuleRegressor, covers_all=False):
    """Find a readable condition that covers `mu` of a table, and the linear model that fits well there.

    Parameters
    ----------
    mu : float in (0, 1]
        The least share of the rows, or of their weight, that the condition must cover.
    condition_on : list of column names, optional
        The columns that the condition may use. The default is all usable ones.
    regress_on : list of column names, optional
        The columns of the linear model. The default is all usable ones.
    monotonic_cst : dict from column names to 1, -1 or 0, or a list with one for each column, optional
        The prediction never falls (1) or never rises (-1) as the column grows, on any row and beyond the training
        range. Such a column is a number, a date, a Boolean or an ordered category, and stays out of the conditions.
    require : list of column names, optional
        The columns that are in every equation, however weak the evidence for them.
    k, max_terms : int
        The condition is an OR of at most `max_terms` terms, each an AND of at most `k` literals.
    n_segments : int
        Search again on the rows that are left, for an ordered list of this many rules. Each covers `mu` of the table.
        For a model of every row, use `SegmentedRegressor`.
    outside : {"rest", "global", "nan"}
        What predicts where no rule holds: an equation that keeps those rows' total, one equation for all rows, or NaN.
    folds : int or scikit-learn splitter, optional
        Repeat the search without each fold, for `figures_` and `predict_interval`.
    curve : bool or list of float
        Also measure the held-out error at other coverages, which for True are 0.1, 0.25, 0.5 and 0.75. It needs
        `folds`. A good `mu` lies just before the error starts to climb.
    confirm : float in (0, 1), optional
        Keep this share of the rows back from the search. They then give `figures_`, with valid standard errors.
    resamples : int, optional
        Repeat the search on this many resamples, for `stability_`.
    family : str or Family, optional
        The kind of target: "normal", the default; "lognormal", whose errors are relative and whose prediction is a
        median; "poisson" for counts; "gamma" and "tweedie" for amounts; "binary"; or an object from `clr.families`.
    scale : {"linear", "log"}
        "log" is another way to name the lognormal family.
    objective : {"error", "gain"}
        Look for the rows with the least error, or for those that gain most from an equation of their own.
    select : bool
        Let the equations choose a few terms among the numbers, the dates, the categories, logarithms and bends.
        Otherwise they are shrunken straight lines in all the columns, which go on beyond the training range.
    extrapolate : bool
        With `select`, let every term go on at its own slope beyond the training range, and without end.
    fitter : Equation, optional
        How a rule's rows are fitted, in place of the default fit and of `select`: see `clr.equations`. It gets
        the numeric columns, or those of `regress_on`.
    max_predictors : int, optional
        The most slopes in an equation. Each equation then chooses its own terms, and none has a table of effects.
    within, reliability, confidence : float, optional
        In place of `mu`, ask for the widest rule that predicts `reliability` of new covered rows to `within` this
        much. On the log scale `within` is a share of the actual value. `certificate_` says whether one was found.
    condition : str or Condition, optional
        A condition of one's own, as the estimator prints them, in place of the search.
    solver : {"native", "cvxpylayers"}
        With "cvxpylayers", the search also starts from the paper's list regression, run on that back end.
    progress : bool
        Show progress bars on standard error.
    random_state : int, RandomState or None

    Examples
    --------
    >>> import numpy as np
    >>> x = np.linspace(-1, 1, 201)[:, None]
    >>> estimator = ConditionalRegressor(mu=0.4).fit(x, np.where(x > 0, 2 * x, np.cos(40 * x))[:, 0])
    >>> estimator.covers([[-0.5], [0.5]]), estimator.predictor_names_[0], estimator.coef_[:1].round(3)
    (array([False,  True]), 'x0', array([2.]))
    """

    within: float | None = None
    reliability: float | None = None
    confidence: float = 0.95


@public("torch_clr")
@dataclass(eq=False, repr=False)
class ConditionalClassifier(OneRuleEstimator, RuleClassifier, covers_all=False, has_classes=True):
    """Find a readable condition that covers `mu` of a table, and a logistic regression for its rows.

    The target has two labels of any type. The arguments are those of `ConditionalRegressor` that make sense for them.
    The rows with the least error are those where the label is nearly certain. To find those where the equation
    differs, use `objective="gain"`. `event` chooses the event, as in `SegmentedClassifier`.

    Examples
    --------
    >>> import numpy as np
    >>> x = np.linspace(-1, 1, 201)[:, None]
    >>> labels = np.where((x[:, 0] > 0) | (np.arange(201) % 2 == 0), "stays", "leaves")
    >>> ConditionalClassifier(mu=0.4).fit(x, labels).predict([[0.5]]).tolist()
    ['stays']
    """

    def _checked(self) -> Parameters:
        if self.outside == "nan":
            raise ValueError("a classifier labels every row, so outside must be 'global' or 'rest': see `covers`")
        return super()._checked()

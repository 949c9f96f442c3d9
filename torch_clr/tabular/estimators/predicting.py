"""The methods by which a regressor and a classifier predict."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

import numpy as np
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.metrics import r2_score

from torch_clr.families import Family
from torch_clr.tabular.coding.chunks import TargetReader
from torch_clr.tabular.estimators.rule_estimator import RuleEstimator
from torch_clr.tabular.model.fitted import Model
from torch_clr.tabular.model.measures import HeldOut
from torch_clr.tabular.model.parameters import Parameters


@dataclass(eq=False, repr=False, kw_only=True)
class RuleRegressor(RegressorMixin, RuleEstimator):
    """The base of the estimators that predict numbers, counts or amounts."""

    family: str | Family | None = None
    scale: Literal["linear", "log"] = "linear"

    def predict(self, X: Any, *, exposure: Any = None) -> np.ndarray:
        """Return the prediction for each row, (N,), in the target's units. The columns of a frame are matched by name.

        With `outside="nan"`, the prediction is NaN on the rows that no rule covers.

        Raises
        ------
        ValueError
            If the fit had an exposure that was no column of X, and this call has none. With `exposure=1` the prediction
            is the rate.
        """
        match, prediction = self._fitted().apply(X, exposure)
        return prediction if self._predicts_outside else np.where(match < 0, np.nan, prediction)

    def score(self, X: Any, y: Any, sample_weight: Any = None, *, exposure: Any = None) -> float:
        """Return R² over all rows. In model selection, `set_score_request(exposure=True)` routes the exposure here.

        With `outside="nan"`, an uncovered row has no prediction and raises a `ValueError`. `covered_score` scores the
        covered rows alone.
        """
        return float(r2_score(y, self.predict(X, exposure=exposure), sample_weight=sample_weight))

    def predict_interval(self, X: Any, level: float = 0.9, *, exposure: Any = None) -> np.ndarray:
        """Return (N, 2) bounds that hold the targets of a share `level` of new covered rows, and NaN on other rows.

        Each rule has its own width. An interval is wider for a row with a missing cell or a new category, and in
        proportion to how far an `unusual` row lies beyond what is usual, until it spans the training targets. If the
        held-out rows were too few, it is unbounded, or NaN where such a widening could not be measured.

        Raises
        ------
        ValueError
            If the fit had neither `folds` nor `confirm`, or its family is binary.
        """
        model = self._fitted()
        return model.bounds(model.read(X, exposure), level)


@dataclass(eq=False, repr=False, kw_only=True)
class RuleClassifier(ClassifierMixin, RuleEstimator):
    """The base of the estimators of labels. `classes_` holds them in sorted order, but with any `event` second."""

    # A target with more than two labels turns this family into the multinomial.
    _FIXED = {"family": "binary"}  # noqa: RUF012
    _MOST_CLASSES: ClassVar[int] = 2

    event: Any = None

    def decision_function(self, X: Any) -> np.ndarray:
        """Return the log-odds of the event, (N,), or the score of each of T classes, (N, T)."""
        return self._fitted().read(X).value

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return the probability of each of `classes_`, (N, T)."""
        return self._fitted().probabilities(self.decision_function(X))

    def predict(self, X: Any) -> np.ndarray:
        """Return the most probable label of each row, (N,)."""
        places = self._fitted().likeliest(self.decision_function(X))
        return self.classes_[places]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = self._MOST_CLASSES > 2
        return tags

    def _target_reader(self, parameters: Parameters) -> TargetReader:
        return TargetReader(parameters.family, [], self._MOST_CLASSES, self.event)

    def _adopt(self, parameters: Parameters, model: Model, held_out: HeldOut | None = None) -> Self:
        labels = model.classes or ()
        self.classes_ = np.array(labels, None if len(set(map(type, labels))) == 1 else object)
        return super()._adopt(parameters, model, held_out)

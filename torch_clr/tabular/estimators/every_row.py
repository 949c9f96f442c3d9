"""The estimators of every row: a few readable segments, each with an equation of its own."""

from dataclasses import dataclass

from torch_clr.stored.pickles import public
from torch_clr.support.checks import require_count
from torch_clr.tabular.coding.chunks import MAX_CLASSES
from torch_clr.tabular.estimators.predicting import RuleClassifier, RuleRegressor
from torch_clr.tabular.estimators.rule_estimator import RuleEstimator
from torch_clr.tabular.model.parameters import Parameters


@dataclass(eq=False, repr=False)
class EveryRowEstimator(RuleEstimator):
    """An estimator whose `rules_` share out all rows. The last of them always holds."""

    max_segments: int = 6

    def _checked(self) -> Parameters:
        require_count("max_segments", self.max_segments)
        return super()._checked()


@public("torch_clr")
@dataclass(eq=False, repr=False)
class SegmentedRegressor(EveryRowEstimator, RuleRegressor, covers_all=True):
    """Split all the rows of a table among a few readable conditions, each with a short equation of its own.

    Held-out rows decide how many segments there are, and one is a fine answer. The arguments that are not listed here
    are those of `ConditionalRegressor`.

    Parameters
    ----------
    max_segments : int
        The most segments, counting the last, which takes the rows that no other does.
    folds : int or scikit-learn splitter, optional
        Repeat the whole fit without each fold, for `figures_` and `predict_interval`. The figures also have the errors
        of one equation and of gradient boosting.
    select : bool
        Choose a few terms among the numbers, the dates, the categories, logarithms and bends. The segments share one
        equation, and each adds what differs. Otherwise, and with a `fitter`, they have straight lines in all columns.

    Examples
    --------
    >>> import numpy as np
    >>> x = np.random.default_rng(0).normal(size=(400, 2))
    >>> estimator = SegmentedRegressor().fit(x, np.where(x[:, 0] > 0, 2 * x[:, 1], -x[:, 1]))
    >>> len(estimator.rules_), estimator.predict([[1, 1], [-1, 1]]).round(1)
    (2, array([ 2., -1.]))
    """


@public("torch_clr")
@dataclass(eq=False, repr=False)
class SegmentedClassifier(EveryRowEstimator, RuleClassifier, covers_all=True, has_classes=True):
    """Split all the rows of a table among a few readable conditions, each with a short logistic regression.

    The target has from 2 to 20 labels of any type. With more than two, all classes share one set of segments, each
    class has an equation for its score, and the softmax of the scores gives the probabilities. The arguments that are
    not listed here are those of `SegmentedRegressor`.

    Parameters
    ----------
    event : label, optional
        Of two labels, the one whose log-odds the equations give. By default it is the later in sorted order.

    Examples
    --------
    >>> import numpy as np
    >>> x = np.linspace(0, 3, 90, endpoint=False)[:, None]
    >>> estimator = SegmentedClassifier().fit(x, np.repeat(["low", "middle", "high"], 30))
    >>> estimator.predict([[0.5], [1.5], [2.5]]).tolist(), estimator.predict_proba(x).shape
    (['low', 'middle', 'high'], (90, 3))
    """

    _MOST_CLASSES = MAX_CLASSES

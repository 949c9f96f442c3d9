"""A stored model with a log link may have a ceiling, which every form of that model keeps."""

import numpy as np
import pytest
import torch

from tests.tabular.handmade import with_model
from torch_clr import ConditionalRegressor, RuleModel, SegmentedRegressor


def test_every_form_of_the_model_stops_at_the_ceiling(cancelling_slopes, tmp_path):
    estimator, _, price, new = cancelling_slopes
    predicted = estimator.predict(new)
    assert predicted.tolist() == [pytest.approx(np.exp(4), rel=0.02), pytest.approx(1.5 * price.max())]
    assert estimator.unusual(new).tolist() == [False, True]
    assert "No prediction is above" in " ".join(estimator.summary().split())

    estimator.save(tmp_path / "model.json")
    assert SegmentedRegressor.load(tmp_path / "model.json").predict(new).tolist() == predicted.tolist()
    model, inputs = estimator.to_rule_model(), estimator.coding_.tensors(new)
    blank = RuleModel(model.conditions, torch.zeros_like(model.weights), "lognormal")
    blank.load_state_dict(model.state_dict())
    assert blank(*inputs).prediction.tolist() == pytest.approx(predicted)
    assert estimator.evaluate(new, predicted).error.value == pytest.approx(0, abs=1e-9)


@pytest.mark.parametrize("has_ceiling", [False, True])
def test_a_ceiling_is_a_rate_and_a_new_fit_has_none(cancelling_slopes, has_ceiling):
    _, frame, rate, new = cancelling_slopes
    years = np.linspace(1, 5, len(frame))
    estimator = ConditionalRegressor(condition="length > 5", family="gamma").fit(frame, rate * years, exposure=years)
    estimator = with_model(estimator, ceiling=np.log(200)) if has_ceiling else estimator
    expected = pytest.approx(2000) if has_ceiling else pytest.approx(10 * np.exp(11.5), rel=0.3)
    assert estimator.predict(new, exposure=[10, 10])[1] == expected
    assert estimator.to_module()(*estimator.coding_.tensors(new), torch.tensor([10, 10]))[0][1].item() == expected

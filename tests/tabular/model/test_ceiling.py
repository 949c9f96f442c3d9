"""With a log link, cells that are each in range can still multiply a prediction many times."""

import numpy as np
import pytest
import torch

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


@pytest.mark.parametrize("extrapolate", [False, True])
def test_the_ceiling_is_a_rate_and_extrapolating_lifts_it(cancelling_slopes, extrapolate):
    _, frame, rate, new = cancelling_slopes
    years = np.linspace(1, 5, len(frame))
    estimator = ConditionalRegressor(condition="length > 5", family="gamma", select=True, extrapolate=extrapolate)
    estimator.fit(frame, rate * years, exposure=years)
    expected = pytest.approx(10 * np.exp(11.5), rel=0.3) if extrapolate else pytest.approx(15 * rate.max())
    assert estimator.predict(new, exposure=[10, 10])[1] == expected
    assert estimator.to_module()(*estimator.coding_.tensors(new), torch.tensor([10, 10]))[0][1].item() == expected

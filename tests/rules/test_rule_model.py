"""`RuleModel`, against its rules applied by hand and against finite differences."""

import copy
import io
import math
import pickle

import pytest
import torch

import torch_clr as clr

COLUMNS = clr.Columns(["age", "size", "town"], categorical={"town": ["Graz", "Linz", "Wels"]})
TEXTS = ["(age > 0.2 and town in {'Graz', 'Linz'}) or size is missing", "-1 < size <= 0.5"]


def rows(count=40):
    generator = torch.Generator().manual_seed(0)
    x, y, z = (torch.randn(count, *shape, generator=generator, dtype=torch.float64) for shape in ([3], [2], []))
    x[:, 2] = torch.arange(count) % 3
    x[::7, 1], x[::11, 0] = math.nan, math.nan
    return x, y, z


def model_of(**settings):
    weights = torch.tensor([[1.0, 2.0], [-1.0, 0.5], [0.0, 0.3]], dtype=torch.float64)
    return clr.RuleModel([clr.Condition.parse(text, COLUMNS) for text in TEXTS], weights, **settings)


def rule_by_hand(age, size, town):
    return 0 if (age > 0.2 and town < 2) or math.isnan(size) else 1 if -1 < size <= 0.5 else 2


def test_the_first_rule_that_holds_predicts_within_its_limits_and_with_the_exposure():
    (x, y, z), limits = rows(), torch.tensor([-0.5, 0.7]).expand(3, 2, 2)
    model = model_of(family="poisson", limits=limits)
    out, rule = model(x, y, exposure=z.exp()), [rule_by_hand(*row) for row in x.tolist()]
    assert out.rule.tolist() == out.membership.argmax(-1).tolist() == rule
    expected = (y.clamp(-0.5, 0.7) * model.weights[rule]).sum(-1).exp() * z.exp()
    torch.testing.assert_close((out.prediction, out.linear), (expected, expected.log()))
    assert all(text in repr(model) for text in TEXTS)
    assert "z = 1 * (town == 'Graz') + 2\n" in repr(model_of(predictor_names=["town == 'Graz'", "intercept"]))


def test_the_loss_is_the_weighted_mean_cost_and_a_shortfall_is_charged():
    (x, y, z), model = rows(), model_of()
    out, weight = model(x, y), torch.arange(40.0).double()
    squares = (out.prediction - z).square()
    torch.testing.assert_close(model.loss(x, y, z, weight), weight @ squares / weight.sum())
    assert model.loss(x, y, z, mu=0.1) == model.loss(x, y, z, mu=0.2)
    assert model.loss(x, y, z, mu=1.0) > model.loss(x, y, z, mu=0.2)
    outside = out.rule == 2
    assert model.loss(x, y, z + 100 * outside, mu=0.2) == model.loss(x, y, z, mu=0.2)


def test_several_outputs_and_classes_and_batches():
    x, y, z = rows()
    weights = torch.randn(3, 2, 4, generator=torch.Generator().manual_seed(1), dtype=torch.float64)
    model = clr.RuleModel(TEXTS, weights, "multinomial", columns=COLUMNS)
    out, labels = model(x, torch.stack([y, 2 * y])), torch.arange(40) % 4
    scores = torch.einsum("nd,ndt->nt", y, weights[out.rule[0]])
    torch.testing.assert_close(out.prediction, torch.stack([scores, 2 * scores]).softmax(-1))
    torch.testing.assert_close(model.loss(x, y, labels), 2 * torch.nn.functional.cross_entropy(scores, labels))
    several = clr.RuleModel(TEXTS, weights, columns=COLUMNS)
    torch.testing.assert_close(several.loss(x, y, scores + z[:, None]), z.square().mean())


def test_soft_conditions_pass_exact_gradients_past_missing_cells_and_tend_to_the_hard_ones():
    x, y, z = rows(15)
    model = model_of().soften(x, learned_columns=["age"], keep_zeros=False)
    present = ~x.isnan() & torch.tensor([True, True, False])

    def outputs(cells, shifts, weights):
        state = {"gates.shifts": shifts, "weights": weights}
        out = torch.func.functional_call(model, state, (x.masked_scatter(present, cells), y))
        return out.prediction, out.membership

    inputs = [each.detach().clone().requires_grad_() for each in (x[present], model.gates.shifts, model.weights)]
    assert torch.autograd.gradcheck(outputs, inputs)
    model.loss(x.requires_grad_(), y, z, mu=0.9).backward()
    assert x.grad.isfinite().all()
    assert model.gates.shifts.grad.count_nonzero() == 3
    model.width = 1e-7
    torch.testing.assert_close(model(x, y).membership, copy.deepcopy(model).eval()(x, y).membership)


def test_only_a_learned_column_makes_a_row_depend_on_its_batch():
    x, y, _ = rows()
    fixed, learned = model_of().soften(x), model_of().soften(x.clone().requires_grad_())
    assert torch.equal(fixed(x, y).membership[:5], fixed(x[:5], y[:5]).membership)
    assert not torch.allclose(learned(x, y).membership[:5], learned(x[:5], y[:5]).membership)
    # A network gains no sharper edge by scaling its score up.
    score = clr.RuleModel(["age > 0"], torch.ones(2, 2), columns=COLUMNS).soften(x, learned_columns=["age"])
    torch.testing.assert_close(score(100 * x, y).membership, score(x, y).membership)
    with pytest.raises(ValueError, match="learned_columns has 'height'"):
        model_of().soften(x, learned_columns=["height"])


@pytest.mark.parametrize("keep_zeros", [True, False])
def test_training_keeps_the_zero_coefficients_unless_asked_otherwise(keep_zeros):
    x, y, z = rows()
    model = pickle.loads(pickle.dumps(model_of().soften(x, keep_zeros=keep_zeros)))
    before, optimiser = model.weights.detach().clone(), torch.optim.AdamW(model.parameters())
    for is_training in (True, False):
        model.train(is_training).loss(x, y, z).backward()
        optimiser.step()
    assert torch.equal(model.weights == before, (before == 0) & keep_zeros)


def test_learned_thresholds_are_printed_applied_and_stored():
    x, y, _ = rows(400)
    model = model_of().soften(x, 0.2).eval()
    assert model.conditions == model_of().conditions
    model.gates.shifts.data += 0.4321
    printed = [clr.Condition.parse(str(each), COLUMNS) for each in model.conditions]
    assert printed != list(model_of().conditions)
    assert torch.equal(clr.RuleModel(printed, model.weights)(x, y).rule, model(x, y).rule)
    torch.save(model.state_dict(), file := io.BytesIO())
    other = clr.RuleModel(["age > 0", "age > 1"], torch.zeros(3, 2).double(), columns=COLUMNS)
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert (other.conditions, other.width) == (model.conditions, 0.2)


@pytest.mark.parametrize("is_soft", [False, True])
def test_transforms_the_compiler_and_export_agree_with_a_plain_call(is_soft):
    x, y, _ = rows()
    model = model_of(limits=torch.tensor([-1.0, 1.0]).expand(3, 2, 2))
    model = model.soften(x) if is_soft else model
    expected = model(x, y).prediction
    torch.testing.assert_close(torch.compile(model, fullgraph=True, backend="eager")(x, y).prediction, expected)
    torch.testing.assert_close(torch.export.export(model, (x, y)).module()(x, y).prediction, expected)
    mapped = torch.func.vmap(model)(torch.stack([x, x]), torch.stack([y, y])).prediction
    torch.testing.assert_close(mapped, torch.stack([expected, expected]))


@pytest.mark.parametrize(("seed", "unit"), [(0, 1e-6), (1, 1.0), (2, 1e6)])
def test_a_softened_rule_and_a_score_learn_a_slanted_edge_in_any_units(seed, unit):
    torch.manual_seed(seed)
    x, y, noise = torch.randn(12_000, 8).split([5, 2, 1], 1)
    slant = x @ torch.nn.functional.normalize(torch.randn(5), dim=0)
    z = unit * torch.where(slant > 0.1, 2 * y[:, 0] - y[:, 1] + 0.1 * noise[:, 0], 2 * noise[:, 0])
    score = torch.nn.Linear(5, 1)
    model = clr.RuleModel(["score > 0"], torch.zeros(2, 2), columns=clr.Columns(["score"])).soften(score(x[:4000]))
    # Adam's rate is in the parameter's own units, and those of the weights are the target's.
    groups = [{"params": [*score.parameters(), model.gates.shifts]}, {"params": model.weights, "lr": 0.03 * unit}]
    optimiser = torch.optim.Adam(groups, 0.03)
    for step, batch in enumerate(torch.randint(4000, (250, 256))):
        model.width = 0.3 * 0.1 ** (step / 250)
        optimiser.zero_grad()
        model.loss(score(x[batch]), y[batch], z[batch], mu=0.4).backward()
        optimiser.step()
    out = model.eval()(score(x[4000:]), y[4000:])
    assert ((out.prediction - z[4000:]) / unit)[out.rule == 0].square().mean() < 2 * 0.1**2
    assert (out.rule == 0).float().mean() > 0.95 * 0.4


def test_weight_averaging_casts_and_copies_leave_the_conditions_exact():
    x, _, _ = rows()
    model = model_of().soften(x)
    average = torch.optim.swa_utils.AveragedModel(model, use_buffers=True)
    for _ in range(7):
        average.update_parameters(model)
    for other in (average.module, copy.deepcopy(model).bfloat16(), pickle.loads(pickle.dumps(model))):
        assert other.conditions == model.conditions


@pytest.mark.parametrize("terms", [[], [[]], [[[]]], [[], [[]]]], ids=["no rule", "never", "always", "both"])
@pytest.mark.parametrize("count", [0, 9])
def test_conditions_without_literals_and_batches_without_rows(terms, count):
    x, y, z = (each.float()[:count] for each in rows())
    weights = torch.arange(2.0 * len(terms) + 2).view(-1, 2)
    model = clr.RuleModel([clr.Condition(each) for each in terms], weights, columns=COLUMNS)
    expected = y @ weights[terms.index([[]]) if [[]] in terms else -1]
    for each in (model, copy.deepcopy(model).soften(rows()[0])):
        torch.testing.assert_close(each(x, y).prediction, expected)
        torch.testing.assert_close(each.loss(x, y, z), (expected - z).square().sum() / max(count, 1))


def test_a_condition_is_bound_to_other_columns_by_name_and_label():
    x, _, _ = rows()
    other = clr.Columns(["town", "size", "age"], categorical={"town": ["Wels", "Linz", "Graz"]})
    swapped = torch.stack([2 - x[:, 2], x[:, 1], x[:, 0]], -1)
    condition = clr.Condition.parse(TEXTS[0], COLUMNS)
    assert torch.equal(condition.bound_to(other)(swapped), condition(x))
    assert torch.equal(condition.named()(x), condition(x))
    assert torch.equal(condition.bound_to(clr.Columns(3))(x), condition(x))
    with pytest.raises(ValueError, match="'town' is not in the table"):
        condition.bound_to(clr.Columns(["age", "size"]))


def test_bad_input_is_refused_by_name():
    (x, y, z), model = rows(), model_of()
    for call, message in [
        (lambda: clr.RuleModel(model.conditions, torch.ones(2, 2)), r"\(3, d\)"),
        (lambda: model(x[:, :2], y), "to match columns"),
        (lambda: model(x, y[:, :1]), "y must be"),
        (lambda: model(x, y, exposure=z.exp()), "no exposure"),
        (lambda: model.loss(x, y, z[:, None]), "z must have shape"),
        (lambda: model_of(family="gamma").loss(x, y, z), "above zero"),
        (lambda: setattr(model, "width", 0.1), "soften"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()

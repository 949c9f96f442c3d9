"""The layer under what training scripts do to a model: averaging, checkpointing, casts, resets and Lightning."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.optim import swa_utils
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import torch_clr as clr

pytestmark = pytest.mark.filterwarnings("error::torch_clr.FitWarning")
COLUMNS = clr.Columns(["a", "b", "town"], categorical={"town": ["Graz", "Linz", "Wels"]})
X, NOISE = torch.randn(1280, 4, generator=torch.Generator().manual_seed(0)).split([3, 1], 1)
X[:, 2] = torch.arange(1280) % 3
INSIDE = X[:, 0] > 0
Z = torch.where(INSIDE, 2 * X[:, 1] + 0.1 * NOISE[:, 0], 3 * NOISE[:, 0])
BATCHES = list(zip(X.split(64), Z.split(64), strict=True))


def layer(**settings):
    settings = {"condition": "a > 0", "search_every": None, "store_rows": True, **settings}
    return clr.ConditionalLinear(COLUMNS, 3, 0.4, **settings)


def trained(head, batches=BATCHES):
    for x, z in batches:
        head.train()(x, x, z)
    return head


def error(head):
    return (head.eval()(X, X).prediction - Z)[INSIDE].square().mean() / 0.1**2


def assert_same_state(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"use_buffers": True},
        {"use_buffers": True, "avg_fn": swa_utils.get_ema_avg_fn(0.999)},
        {"use_buffers": True, "multi_avg_fn": swa_utils.get_ema_multi_avg_fn(0.5)},
        {"use_buffers": True, "multi_avg_fn": swa_utils.get_swa_multi_avg_fn()},
    ],
    ids=["copied", "swa", "slow ema", "fast ema", "foreach swa"],
)
def test_an_average_has_the_newest_condition_exactly_however_often_it_changed(settings):
    head = trained(layer(), BATCHES[:4])
    average = swa_utils.AveragedModel(network := nn.Sequential(nn.Linear(3, 3), head), **settings)
    for change in range(36):
        head.condition = f"(a > {change / 70} and town != '{COLUMNS.labels[2][change % 3]}') or a > 1.1"
        average.update_parameters(network)
        assert average.module[1].condition == head.condition
        torch.testing.assert_close(average.module[1].weights, head.weights, rtol=1e-5, atol=1e-6)
    assert error(trained(copy.deepcopy(average.module[1]))) < 1.2


def test_an_average_has_the_mean_of_the_equations_under_its_condition():
    head, seen = layer(condition="b > 0"), []
    average = swa_utils.AveragedModel(head, use_buffers=True)
    for step, batch in enumerate(BATCHES):
        if step == 12:
            head.condition, seen = "a > 0", []
        seen.append(trained(head, [batch]).weights)
        average.update_parameters(head)
    torch.testing.assert_close(average.module.weights, torch.stack(seen).mean(0))


def test_it_warns_once_the_changes_are_more_than_an_average_can_follow():
    head, conditions = layer(), [clr.Condition.parse(text, COLUMNS) for text in ("a > 0.1", "b <= 0.3")]
    for change in range(479):
        head.condition = conditions[change % 2]
    assert head.condition == conditions[0]
    with pytest.raises(ValueError, match="buffer_dtype"):
        cast(copy.deepcopy(head), torch.bfloat16).eval()(X, X)
    with pytest.warns(clr.FitWarning, match="begin a new average"):
        head.condition = conditions[1]
    assert head.condition == conditions[1]


def test_update_bn_leaves_the_layer_alone():
    class Network(nn.Sequential):
        def forward(self, x):
            return self[1](x, self[0](x))

    before = copy.deepcopy(head := trained(layer()))
    swa_utils.update_bn(BATCHES, network := Network(nn.BatchNorm1d(3), head))
    assert network[0].num_batches_tracked == len(BATCHES)
    assert_same_state(head, before)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("calls", [[0], [0, 1, 2], [0, 0, 1]], ids=str)
def test_activation_checkpointing_changes_neither_state_nor_gradients(reentrant, calls):
    def run(call):
        head, gradients = layer(width=0.2), []
        for step in range(4):
            inputs, total = [BATCHES[3 * step + each][0].clone().requires_grad_() for each in calls], 0
            for place, (each, x) in enumerate(zip(calls, inputs, strict=True)):
                loss = call(lambda x, z: head(x, x.tanh(), z).loss, x, BATCHES[3 * step + each][1])
                total, head.width = total + (1 + place) * loss, 0.9 * head.width
            head.condition = f"a > {step / 10}"
            total.backward()
            gradients += [x.grad for x in inputs]
        return head.state_dict(), gradients

    plain = run(lambda work, *rows: work(*rows))
    torch.testing.assert_close(run(lambda *given: checkpoint(*given, use_reentrant=reentrant)), plain, rtol=0, atol=0)


def test_a_recomputed_batch_that_it_no_longer_knows_is_refused():
    head, (x, z) = layer(), BATCHES[0]
    loss = checkpoint(lambda y: head(x, y, z).loss, x.clone().requires_grad_(), use_reentrant=False)
    trained(head, 64 * [BATCHES[1]])
    with pytest.raises(NotImplementedError, match="activation checkpointing"):
        loss.backward()


def test_small_batches_as_in_gradient_accumulation_find_the_segment():
    head = trained(layer(condition=None, warmup=100, search_every=400), zip(X.split(8), Z.split(8), strict=True))
    out = head.eval()(X, X, Z)
    assert out.loss < 1.3 * 0.1**2
    assert out.covered.float().mean() > 0.39


def test_a_reset_or_the_meta_device_gives_a_new_layer():
    with torch.device("meta"):
        empty, assigned = layer(), layer()
    assert "mu=0.4" in repr(empty)
    for values in empty.to_empty(device="cpu").state_dict().values():
        values.fill_(7)
    used = trained(layer())
    assigned.load_state_dict(copy.deepcopy(used.state_dict()), assign=True)
    assert_same_state(trained(assigned), trained(used))
    used.condition = "b > 0"
    for head in (empty, used):
        head.reset_parameters()
        assert_same_state(trained(head), trained(layer()))


def cast(head, dtype):
    for buffer in head.buffers():
        buffer.data = buffer.to(dtype)
    return head


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_buffers_that_are_cast_in_place_lose_nothing_that_lasts(dtype):
    own = trained(layer(condition="a > 0.0123456789"))
    head = cast(copy.deepcopy(own), dtype)
    assert head.condition == own.condition
    assert error(head) < 1.2
    assert_same_state(trained(head), trained(own))


@pytest.mark.parametrize("step", [0, 10])
@pytest.mark.parametrize("size", [100, 1e6, 1e12])
@pytest.mark.parametrize("in_target", [False, True])
def test_one_wild_cell_does_not_spoil_the_equation(step, size, in_target):
    head, (x, z) = trained(layer(), BATCHES[:step]), BATCHES[step]
    features, z = x.clone(), z.clone()
    (z if in_target else features[:, 1])[x[:, 0].argmax()] = size
    head(x, features, z)
    assert error(trained(head, BATCHES[12:16])) < 1.3


def test_a_lasting_change_of_scale_is_followed():
    head = trained(layer())
    for x, z in 2 * BATCHES:
        head(x, x, 1000 * z)
    assert math.isclose(head.weights[1], 2000, rel_tol=0.02)


def test_a_condition_is_bound_by_name_and_becomes_a_rule_model():
    other = clr.Columns(["town", "a"], categorical={"town": ["Wels", "Graz"]})
    condition = clr.Condition.parse("a > 0 and town == 'Graz'", other)
    for given in (condition, condition.named(), str(condition)):
        head = trained(layer(condition=given), BATCHES[:2]).eval()
        assert torch.equal(head(X, X).covered, INSIDE & (X[:, 2] == 0))
    out = head.to_rule_model()(X, nn.functional.pad(X, (0, 1), value=1.0))
    torch.testing.assert_close((out.prediction, out.rule == 0), (head(X, X).prediction, head(X, X).covered))
    with pytest.raises(ValueError, match="'age'"):
        layer(condition=clr.Condition.parse("age > 0", ["age"]))


@pytest.mark.filterwarnings("ignore::UserWarning:lightning", "ignore::FutureWarning:lightning")
def test_lightning_averages_accumulates_predicts_and_stores_it(tmp_path):
    lightning = pytest.importorskip("lightning")

    class Model(lightning.LightningModule):
        def __init__(self, columns):
            super().__init__()
            self.save_hyperparameters()
            self.encoder, self.head = nn.Linear(3, 3), clr.ConditionalLinear(columns, 3, 0.4, warmup=12)

        def training_step(self, batch):
            return self.head(batch[0], self.encoder(batch[0]), batch[1]).loss

        validation_step = training_step

        def predict_step(self, batch):
            return self.head(batch[0], self.encoder(batch[0]))

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 1e-4)

    torch.manual_seed(0)
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    averaging = lightning.pytorch.callbacks.WeightAveraging()
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=2, accumulate_grad_batches=2, callbacks=averaging, **quiet
    )
    loader = DataLoader(TensorDataset(X, Z), 64)
    trainer.fit(model := Model(COLUMNS), loader, loader)
    trainer.save_checkpoint(tmp_path / "model.ckpt")
    assert model.head.steps == 40
    for each in (model, Model.load_from_checkpoint(tmp_path / "model.ckpt", weights_only=True)):
        outputs = trainer.predict(each, loader)
        prediction, covered = (torch.cat([getattr(out, name) for out in outputs]) for name in ("prediction", "covered"))
        assert covered.float().mean() > 0.39
        assert (prediction - Z)[covered].square().mean() < 2 * 0.1**2

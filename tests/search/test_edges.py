"""Odd but valid uses of the search on real columns."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import torch_clr as clr
from experiments.counting import counted
from tests.search.tables import COLUMNS, random_tensors
from torch_clr import Condition, Split
from torch_clr.paper.list_regression import ListRegression
from torch_clr.rules.literals import PackedTerms
from torch_clr.rules.rule_model import GatedLinear
from torch_clr.search.bins import ConditionBatch, Ranked

QUICK = clr.SearchPolicy(afresh=False, smoothing=False)


def module(mu=0.4, columns=COLUMNS, **options):
    return clr.ConditionalLinearRegression(mu, columns=columns, **options)


def planted():
    """The equation is exact where the first column is positive."""
    x, y, noise, _ = random_tensors(0, rows=100)
    inside = x[:, 0] > 0
    return x, y, 5 * y[:, 1] + torch.where(inside, 0, 9 * noise.flip(0)), inside


@pytest.mark.parametrize("split", [Split(3, "in", (77, 88)), Split(1, "missing"), Split(1, "==", 0.5)], ids=str)
def test_a_start_that_covers_no_row_still_leads_to_mu(split):
    x, y, z, _ = planted()
    result = module(policy=QUICK)(x, y, z, start=Condition([[split]]))
    assert result.status == clr.Status.OK
    assert result.best.condition(x).double().mean() >= 0.4
    assert not any("inf" in str(each.condition) for each in result.candidates)


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        (Split(2, "==", 0), Split(2, "<=", 0)),
        (Split(2, "!=", 0), Split(2, ">", 0)),
        (Split(2, "in", (2, 3)), Split(2, ">", 1)),
        (Split(3, ">", 3), Split(3, "in", (4, 5))),
        (Split(3, "not in", (1, 2)), Split(3, "in", (0, 3, 4, 5))),
        (Split(0, "<=", 0.3), Split(0, "<=", 0.3)),
        (Split(0, "missing"), Split(0, "missing")),
        (Split(0, "<=", 99), None),
    ],
    ids=str,
)
def test_a_starts_literal_keeps_its_rows_on_either_kind_of_column(given, meant):
    x, _, _, weight = random_tensors(0, missing=0.1)
    ranked = Ranked.of(x.T[None], weight[None], torch.tensor([COLUMNS.categorical]))
    terms = PackedTerms(*(each[None] for each in vars(PackedTerms.of([[given]], x.device)).values()))
    conditions = ConditionBatch.unpacked(terms, torch.tensor([[True]]), ranked, weight[None])
    assert torch.equal(conditions.rows(ranked)[0, 0], Condition([[meant] if meant else []], COLUMNS)(x))


def test_a_start_is_judged_by_its_size_and_not_by_its_room():
    x, y, z, inside = planted()
    first = module()(x, y, z)
    assert torch.equal(module(k=1, max_terms=1, policy=QUICK)(x, y, z, start=first).covers(x)[0], inside)
    with pytest.raises(ValueError, match="up to 2 literals, past max_terms=4 or k=1"):
        module(k=1)(x, y, z, start=Condition([[Split(0, ">", 0), Split(1, ">", 0)]]))


def test_gain_on_boolean_attributes_starts_from_a_boolean_condition():
    x, y, z, inside = planted()
    result = module(0.45, None, objective="gain", policy=QUICK)(x > 0, y, z, start=Condition([[(0, True)]]))
    assert (result.covers(x > 0) == inside).all(-1).any()


def test_one_block_and_blocks_with_huge_labels_hide_no_regime():
    x, y, z, inside = planted()
    blocks = torch.stack([torch.zeros(100).long(), 2**62 + torch.arange(100) // 5, torch.arange(100) // 5])
    result = module()(x, y, z, blocks=blocks)
    assert (result.covers(x)[:, 0] == inside).all()
    assert torch.equal(result.covers(x)[1], result.covers(x)[2])


def test_a_list_regression_that_fails_is_flagged_and_noticed(monkeypatch):
    forward = ListRegression.forward

    def failing(*arguments, **options):
        listed = forward(*arguments, **options)
        return replace(listed, valid=listed.valid & False, bound_met=listed.bound_met & False)

    monkeypatch.setattr(ListRegression, "forward", failing)
    with pytest.warns(clr.FitWarning):
        result = module(list_regression=True)(*random_tensors(0, rows=60))
    assert result.status == clr.Status.TRACE_BOUND_MISSED | clr.Status.EMPTY_LIST
    assert result.best.coverage >= 0.4


def test_a_default_call_on_400_rows_is_few_operations_and_waits():
    flats = clr.datasets.rentals(rows=400)
    rent = torch.tensor(flats.pop("rent").to_numpy())
    coding = clr.tabular.Coding.of(flats)
    counts = counted(lambda: module(columns=coding.columns)(*coding.tensors(flats), rent))
    assert counts.operations.total() < 18_000
    assert counts.waits.total() < 120


@pytest.mark.filterwarnings("ignore:mu was raised")
def test_degenerate_problems_get_finite_answers_and_gradients():
    x, y, z, _ = planted()
    weight = torch.ones(6, 100).double()
    weight[4, 1:], weight[5] = 0, 1.4 ** torch.arange(100.0)
    x, z = torch.stack([x * 0, x * torch.nan, *[x] * 4]), torch.stack([z, z, z * 0, y[:, 0], z, z])
    leaves = [each.requires_grad_() for each in (y, z, weight)]
    result = module()(x, *leaves)
    assert (result.coverage >= 0.4).all()
    gradients = torch.autograd.grad(result.loss[:, 0].sum() + result.weights[:, 0].sum(), leaves)
    assert all(each.isfinite().all() for each in (result.loss, result.weights, *gradients))


@pytest.mark.parametrize("other", [[[(0, True), (1, False)]], [[Split(3, "in", (1, 2))], [Split(0, ">", 1)]]])
def test_a_served_module_loads_the_state_of_one_on_other_columns(other):
    x, y, _, _ = planted()
    x = x if Condition(other).columns else x > 0
    served = GatedLinear(Condition([[Split(0, "<=", 1)]]), y[0])
    served.load_state_dict(GatedLinear(Condition(other), y[1]).state_dict())
    assert served.condition == Condition(other)
    torch.testing.assert_close(served(x, y), (y @ y[1], Condition(other)(x)))


def test_columns_and_splits_take_plain_forms_and_name_bad_ones():
    assert clr.Columns(2, None, dates=["x1"]) == clr.Columns(2, dates={1: False})
    assert clr.Columns(2, {0: None}) == clr.Columns(2, np.int64(0))
    assert str(Condition([[Split(0, "in", (-0.0, -2))]])) == "x0 in {-2, 0}"
    with pytest.raises(ValueError, match="use the operator 'missing'"):
        Split(0, "==", torch.nan)
    with pytest.raises(ValueError, match="days since 1970"):
        str(Condition([[Split(0, ">", 1.7e9)]], clr.Columns(1, dates=0)))
    with pytest.raises(ValueError, match="smoothing must be True or False"):
        clr.SearchPolicy(smoothing="no")

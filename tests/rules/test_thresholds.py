import torch

import torch_clr as clr


def test_cuts_start_on_quantiles_and_cool_to_the_hard_attributes():
    columns = torch.stack([torch.arange(100.0), 1e6 - 1e3 * torch.arange(100.0), torch.ones(100)], 1)
    thresholds = clr.LearnableThresholds(columns, cuts=3, softness=1e-5)
    torch.testing.assert_close(thresholds.cuts[0], torch.tensor([25.0, 50, 75]))
    between = columns + torch.tensor([0.5, 500, 0.5])
    expected = (between[:, :, None] > thresholds.cuts).flatten(1)
    assert torch.equal(thresholds.harden(between), expected)
    torch.testing.assert_close(thresholds(between), expected.float())


def test_gradcheck():
    columns = torch.randn(8, 2, generator=torch.Generator().manual_seed(0), dtype=torch.float64, requires_grad=True)
    thresholds = clr.LearnableThresholds(columns, cuts=2, softness=0.5)

    def attributes(cuts, columns):
        return torch.func.functional_call(thresholds, {"standard_cuts": cuts}, columns)

    assert torch.autograd.gradcheck(attributes, (thresholds.standard_cuts, columns))


def test_an_annealed_softness_is_saved_and_loaded():
    columns = torch.arange(12.0).view(6, 2)
    annealed, fresh = (torch.nn.Sequential(clr.LearnableThresholds(columns)) for _ in range(2))
    annealed[0].softness = 0.0123
    fresh.load_state_dict(annealed.state_dict())
    assert fresh.half()[0].softness == 0.0123

import pytest
import scipy.linalg
import torch

from torch_clr.sketch import fwht


@pytest.mark.parametrize("bits", range(10))
def test_matches_scipy(bits):
    n = 2**bits
    expected = torch.from_numpy(scipy.linalg.hadamard(n, dtype=float)) / n**0.5
    for dim in (0, 1):
        torch.testing.assert_close(fwht(torch.eye(n, dtype=torch.float64), dim), expected, atol=1e-15, rtol=0)


def test_is_an_isometry_and_its_own_inverse(device):
    x = torch.randn(3, 2**13, 2, generator=torch.Generator(device).manual_seed(0), device=device, dtype=torch.float64)
    mixed = fwht(x, dim=-2)
    torch.testing.assert_close(mixed.norm(dim=1), x.norm(dim=1))
    torch.testing.assert_close(fwht(mixed, dim=1), x)


def test_gradient():
    assert torch.autograd.gradcheck(fwht, torch.linspace(0, 1, 32, dtype=torch.float64, requires_grad=True))


@pytest.mark.parametrize("n", [0, 12])
def test_other_lengths_are_refused(n):
    with pytest.raises(ValueError, match=f"power of two.*got {n}"):
        fwht(torch.ones(n))

"""The reference back end: the SDP as a cvxpylayers layer."""

import math
from dataclasses import dataclass
from types import ModuleType

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual
from torch.nn.functional import pad

from torch_clr.solvers.problem import Problem, SolverResult, scaled
from torch_clr.solvers.structured import first_iterate
from torch_clr.stored.pickles import public
from torch_clr.support.checks import require_count, require_positive
from torch_clr.support.tensors import block_size
from torch_clr.support.transforming import transformed, uncompiled

# Moreau's tolerance is on the whole objective, so it places a term loosely that is this much smaller than the largest.
LIGHT_SHARE = 1e-3
# In scaled units, an eigenvalue of H that is less negative than this is taken for rounding.
_ROUNDING = 1e-10
# Moreau keeps a dense block of order (d + 1)(d + 2)/2 for each term of each problem, at about 200 bytes an entry.
_MOST_BLOCK_ENTRIES = 2**21
_BISECTIONS = 60


@public("torch_clr.solvers")
@dataclass(frozen=True, kw_only=True)
class CvxpyLayersSolver:
    """The `Solver` named "cvxpylayers": Moreau's interior-point method through cvxpylayers, with first derivatives.

    It solves on the CPU, or on the tensors' own GPU if Moreau's CUDA build is installed. Its libraries are
    installed with this package only on x86-64 Linux and on Macs with Apple silicon, up to Python 3.13. On Arm Linux
    and on newer Pythons, `pip install cvxpylayers` builds them, which needs a C++ compiler.

    The first call for a shape compiles a layer, and recent layers are cached. Warm starts are ignored.

    Parameters
    ----------
    tolerance : float
        The goal for the duality gap and the residuals. An answer within 100 times this counts as converged.
    max_steps : int
        Interior-point steps, after which a problem is reported as not converged.
    max_entries : int
        A problem with more than this many entries m·d² in its matrices H is refused.
    """

    tolerance: float = 1e-8
    max_steps: int = 100_000
    max_entries: int = 200_000

    def __post_init__(self) -> None:
        require_positive("tolerance", self.tolerance)
        require_count("max_steps", self.max_steps)
        require_count("max_entries", self.max_entries)

    def check_size(self, problems: int, terms: int, dim: int) -> None:
        """Check a batch's size before it is laid out in memory.

        Raises
        ------
        ValueError
            If a problem has more than `max_entries` entries.
        """
        if terms * dim**2 > self.max_entries:
            raise ValueError(
                f"{terms} terms in {dim} dimensions make {terms * dim**2} entries, and max_entries is "
                f'{self.max_entries}: pass solver="native", or solver=CvxpyLayersSolver(max_entries=...)'
            )

    @uncompiled
    def __call__(
        self, hessians: Tensor, pulls: Tensor, trace_penalty: Tensor, warm_start: Tensor | None = None
    ) -> SolverResult:
        """Solve a batch of programs, as `Solver` describes them.

        Returns
        -------
        SolverResult
            Gradients pass through it once, in reverse mode.

        Raises
        ------
        ValueError
            If a problem has more than `max_entries` entries.
        NotImplementedError
            Under `torch.func`, or in forward mode.
        ModuleNotFoundError
            If cvxpylayers or Moreau is not installed, as on Windows.
        """
        self.check_size(*pulls.shape)
        cone_program = _import_cone_program()
        problem, units = scaled(hessians, pulls, trace_penalty)
        if transformed(*problem) or any(unpack_dual(tensor).tangent is not None for tensor in problem):
            raise NotImplementedError(
                'cvxpylayers has no torch.func or forward mode: use solver="native", or torch.autograd.grad'
            )
        device = cone_program.device_for(pulls)
        H, g, _, share = problem = Problem(*(tensor.to(device) for tensor in problem))
        eye = torch.eye(g.shape[2], dtype=g.dtype, device=device)
        # Moreau takes convexity on trust.
        convex = ~torch.linalg.cholesky_ex(H.detach() + _ROUNDING * eye).info.any(1)
        counts = ((share > 0).sum(1) * (units.posed.to(device) & convex)).tolist()
        offsets, ellipsoid, converged = torch.zeros_like(g), torch.zeros_like(H[:, 0]), torch.zeros_like(convex)
        # Problems with about as many terms are one batch. So no answer depends on padding, or on the other problems.
        sizes = torch.tensor([_padded_size(count) for count in counts], device=device)
        for size in sizes[sizes > 0].unique().tolist():
            most = block_size(_MOST_BLOCK_ENTRIES, device) // (size * math.comb(len(eye) + 2, 2) ** 2)
            for items in (sizes == size).nonzero().view(-1).split(max(most, 1)):
                batch = Problem(*(tensor[items] for tensor in problem))
                offsets[items], ellipsoid[items], converged[items] = self._solve(batch, size)
        light = (share > 0) & (share < LIGHT_SHARE) & converged[:, None]
        for item in light.any(1).nonzero().view(-1).tolist():
            terms = light[item]
            offsets[item, terms] = _best_inside(H[item, terms], g[item, terms], ellipsoid[item].clone())
        return units.restore(*(tensor.to(pulls.device) for tensor in (offsets, ellipsoid, converged)))

    def _solve(self, problem: Problem, size: int) -> tuple[Tensor, Tensor, Tensor]:
        """Solve SDPs that have at most `size` terms besides padding, as one batch of exactly `size` terms.

        Returns the terms' (B, m, d) coefficients less the centre, the (B, d, d) ellipsoids, and the (B,) mask of the
        problems that converged.
        """
        (_, terms, dim), extra = problem.g.shape, max(0, size - problem.g.shape[1])
        live = pad(problem.share > 0, (0, extra))
        order = live.argsort(dim=1, descending=True, stable=True)[:, :size, None]
        length, gain = _balanced_units(problem)
        H = pad(problem.H * gain[..., None], (0, 0, 0, 0, 0, extra))
        g = pad(problem.g * gain / length, (0, 0, 0, extra))
        # Spare terms have H = I and g = 0, so they sit at the centre and leave the solution unique.
        H = H.where(live[..., None, None], torch.eye(dim, dtype=H.dtype, device=H.device))
        data = H.take_along_dim(order[..., None], 1), g.take_along_dim(order, 1), problem.lam * gain.view(-1)
        v, Y, converged = _import_cone_program().solve(*data, self.tolerance, self.max_steps)
        offsets = torch.zeros_like(g).scatter(1, order.expand_as(v), v).where(live[..., None], 0)
        return offsets[:, :terms] * length, Y * length**2, converged


def _import_cone_program() -> ModuleType:
    """Import the back end on first use, so that the default solver neither loads nor needs its libraries."""
    try:
        from torch_clr.solvers import cone_program
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            'the solver "cvxpylayers" needs the packages cvxpylayers and moreau, which have builds only for x86-64 '
            f"Linux and for Macs with Apple silicon, up to Python 3.13. Here {error.name} is missing: use the default "
            'solver, "native"',
            name=error.name,
        ) from error
    return cone_program


def _balanced_units(problem: Problem) -> tuple[Tensor, Tensor]:
    """Return a unit of length and a factor on the objective, each (B, 1, 1), that balance cones and their duals.

    Moreau regularises the system that it differentiates, which in other units can make a gradient 10% wrong or more.
    Measured against the native solver, it does best with tr Y near 2 and λ near a quarter, while H stays near 1.
    """
    with torch.no_grad():
        length = 0.7 * torch.linalg.matrix_norm(first_iterate(problem, None).L, keepdim=True)
        units = torch.stack([length, (0.25 / problem.lam).clamp(0.05, 3).view_as(length)])
        # They move in steps, since Moreau's last iterations would magnify even a difference in their rounding.
        length, gain = (4 * units.log2()).round().div(4).exp2()
    return length, gain


def _padded_size(terms: int) -> int:
    """Return the number of `terms` rounded up to four significant bits, which adds at most an eighth.

    So few sizes remain that the cache of compiled layers usually has the one needed.
    """
    step = 1 << max(0, terms.bit_length() - 4)
    return -(-terms // step) * step


def _best_inside(H: Tensor, g: Tensor, Y: Tensor) -> Tensor:
    """Return the (m, d) vectors v_i that minimise v'H_i v − 2g_i'v within a fixed ellipsoid, vv' ⪯ Y.

    H is (m, d, d), g is (m, d), and Y is (d, d) and may be singular. The answer is v = Yu with u = (HY + αI)⁻¹g, at the
    least α for which u'Yu ≤ 1. It has first derivatives.
    """
    eye = torch.eye(len(Y), dtype=Y.dtype, device=Y.device)
    with torch.no_grad():
        values, vectors = torch.linalg.eigh(Y)
        L = vectors * values.clamp(min=0).sqrt()
        curvatures, axes = torch.linalg.eigh(L.mT @ H @ L)
        curvatures, pulls = curvatures.clamp(min=0), ((g @ L)[:, None] @ axes)[:, 0]
        alpha = pulls.norm(dim=1, keepdim=True) + curvatures[:, -1:] + torch.finfo(Y.dtype).tiny
        low = least = 1e-10 * alpha
        for _ in range(_BISECTIONS):
            middle = low.sqrt() * alpha.sqrt()
            outside = (pulls / (curvatures + middle)).norm(dim=1, keepdim=True) > 1
            low, alpha = torch.where(outside, middle, low), torch.where(outside, alpha, middle)
        decline = 2 * (pulls**2 / (curvatures + alpha) ** 3).sum(1, keepdim=True)
        decline = torch.where(low > least, decline, torch.inf)
    HY = H @ (Y + (L @ L.mT - Y).detach())
    u = torch.linalg.solve(HY + alpha[..., None] * eye, g)
    reach = (u @ Y * u).sum(1, keepdim=True)
    # A Newton step of length zero, which gives α its derivative where the constraint binds.
    alpha = alpha + (reach - reach.detach()) / decline
    return torch.linalg.solve(HY + alpha[..., None] * eye, g) @ (Y + (L @ L.mT - Y).detach())

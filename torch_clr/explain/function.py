"""Shapley values of any function."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_clr.explain import methods, regression
from torch_clr.explain.explanation import Explanation, column_names
from torch_clr.explain.game import Game, labels, pieces, read_inputs
from torch_clr.explain.methods import Plan, on_device
from torch_clr.sketch.transforms import draw_seed
from torch_clr.support.checks import require_count
from torch_clr.support.tensors import floating

Method = Literal["leverage", "regression", "monte_carlo", "sample_reuse", "exact", "linear"]

MAX_EXACT_COLUMNS = 20
MAX_PLAN_CELLS = 2**27
_CALLS_PER_COLUMN = 40
_CHUNK_CELLS = 2**22
# Each method's plan, and the fewest calls with which it works on d columns.
_METHODS: dict[str, tuple[Callable[[int, int, np.random.Generator], Plan], Callable[[int], int]]] = {
    "leverage": (regression.leverage, lambda d: 2 * d),
    "regression": (regression.regression, lambda d: 2 * d),
    "monte_carlo": (methods.monte_carlo, lambda d: d + 1),
    "sample_reuse": (methods.sample_reuse, lambda d: 5),
    "exact": (methods.exact, lambda d: 2**d),
    "linear": (methods.linear, lambda d: d + 2),
}


def shapley(
    f: Callable[[Any], Any],
    x: Any,
    baseline: Any,
    method: Method = "leverage",
    budget: int | None = None,
    seed: int = 0,
    *,
    generator: torch.Generator | None = None,
    batch_size: int = 4096,
    names: Sequence[str] | None = None,
) -> Explanation[Any]:
    """Compute Shapley values, which divide f(x) - f(baseline) among the columns of `x`.

    Parameters
    ----------
    f : callable
        Maps (B, d) to (B,). It is given tensors if `x` is a tensor, and NumPy arrays otherwise.
    x : (..., d)
        The rows to explain.
    baseline : (d,) or (m, d)
        What an absent column is replaced by: one row, or a background set over which `f` is averaged.
    method : {"leverage", "regression", "monte_carlo", "sample_reuse", "exact", "linear"}
        The first four sample. "leverage" is a regression on coalitions that are drawn by their leverage scores, and
        "regression" draws them by its own weights, as Kernel SHAP does. "monte_carlo" averages the gains along random
        orders, and "sample_reuse" lets every coalition inform every column. Those two are unbiased. "exact" takes 2^d
        calls, for d up to 20. "linear" is for a linear or additive `f`.
    budget : int, optional
        The most calls for each row, with the two at the row and at the baseline. A call is the value of one
        coalition, and costs `f` one input for each row of the background. By default 40 d for the sampling methods.
    seed : int
        Fixes the sample. A row's values do not depend on the other rows, or on its place among them.
    generator : torch.Generator, optional
        Draws a fresh sample at each call, in place of `seed`.
    batch_size : int
        The most inputs that `f` is given at once.
    names : sequence of str, optional
        The d column names. By default those of a data frame, or x0, x1 and so on.

    Returns
    -------
    Explanation
        Tensors on the device of `x`, differentiable through `f`, or NumPy arrays if `x` is not a tensor.

    Raises
    ------
    ValueError
        If the shapes disagree, a setting does not suit the method, or `f` gives other than one finite number a row.

    Notes
    -----
    No method has a penalty that sets values to zero. A column that equals the baseline gets exactly zero, and costs no
    calls. A standard error is infinite where the budget leaves no way to estimate it.

    Examples
    --------
    >>> shapley(lambda rows: rows[:, 0] * rows[:, 1] + rows[:, 2], torch.tensor([2.0, 3.0, 4.0]), torch.zeros(3)).values
    tensor([3., 3., 4.])
    """
    if method not in _METHODS:
        raise ValueError(f"method must be one of {', '.join(_METHODS)}, got {method!r}")
    require_count("seed", seed, least=0)
    require_count("batch_size", batch_size)
    rows, background = read_inputs(x, baseline)
    *batch, d = rows.shape
    names = column_names(labels(x) if names is None else names, d)
    budget = _checked_budget(method, budget, d)
    if generator is not None:
        seed = draw_seed(generator)
    game = Game(f, background, takes_numpy=not isinstance(x, Tensor), batch_size=int(batch_size))

    with torch.set_grad_enabled(torch.is_grad_enabled() and not game.takes_numpy):
        values, variances, ends, calls = _play(game, rows.reshape(-1, d), method, budget, seed)
    dtype = floating(rows.dtype)
    if method == "linear":
        _require_additive(values, ends, dtype)
    values, errors = (each.to(dtype).contiguous().view(*batch, d) for each in (values, variances.sqrt()))
    base_value, prediction = (each.to(dtype).reshape(batch) for each in ends.unbind(1))
    explanation = Explanation(values, errors, base_value, prediction, calls, names)
    return explanation.numpy() if game.takes_numpy else explanation


def _checked_budget(method: str, budget: int | None, d: int) -> int:
    """Return the number of calls for each row: `budget` or its default, cut to the most that `method` can use.

    A budget that is too small or too large for the method on `d` columns raises a ValueError.
    """
    if method == "exact" and d > MAX_EXACT_COLUMNS:
        raise ValueError(f"method='exact' takes at most {MAX_EXACT_COLUMNS} columns, got {d}; use method='leverage'")
    least = _METHODS[method][1](d)
    if budget is None:
        budget = max(least, _CALLS_PER_COLUMN * d)
    require_count("budget", budget)
    if budget < least:
        remedy = ", or use method='leverage'" if method == "exact" else ""
        raise ValueError(f"method={method!r} needs a budget of at least {least} for {d} columns, got {budget}{remedy}")
    most = {"exact": least, "linear": least, "leverage": 2**d, "regression": 2**d}.get(method, budget)
    budget = int(min(budget, most))
    if budget * d > MAX_PLAN_CELLS:
        raise ValueError(f"budget times columns must be at most {MAX_PLAN_CELLS:,}, got {budget:,} times {d:,}")
    return budget


def _play(game: Game, rows: Tensor, method: str, budget: int, seed: int) -> tuple[Tensor, Tensor, Tensor, int]:
    """Estimate the Shapley values of the (n, d) `rows`, with at most `budget` coalitions for each row.

    Returns the (n, d) values, their (n, d) variances, the (n, 2) predictions at the baseline and at the row, and the
    most coalitions that any row took.
    """
    players = game.players(rows)
    counts = players.sum(1)
    # A column that does not play takes a spare last seat, which gets nothing.
    seats = np.where(players, players.cumsum(1) - 1, counts[:, None])
    d, calls = rows.shape[1], 0
    found = rows.new_zeros(len(players), 2 * d + 2, dtype=torch.float64)
    for count in set(counts.tolist()):
        draw = _METHODS[method][0] if count > 1 else methods.exact
        plan = draw(count, budget - 2, np.random.default_rng(seed))
        sets = np.ones((len(plan.coalitions) + 2, count + 1), bool)
        sets[0], sets[2:, :-1] = False, plan.coalitions
        calls = max(calls, len(sets))
        for members in pieces(np.flatnonzero(counts == count), max(1, _CHUNK_CELLS // len(sets))):
            index, seat = on_device(members, rows), on_device(seats[members], rows)
            worth = game.worth(rows.index_select(0, index), on_device(sets, rows), seat)
            _require_finite(worth, members)
            gains = worth - worth[:, :1]
            value, variance = plan.estimate(gains[:, 2:], gains[:, 1:2])
            if count < d:
                value, variance = (pad(part, (0, 1)).gather(1, seat) for part in (value, variance))
            found.index_copy_(0, index, torch.cat([value, variance.detach(), worth[:, :2]], 1))
    values, variances, ends = found.split_with_sizes([d, d, 2], 1)
    return values, variances.detach(), ends, calls


def _require_finite(worth: Tensor, members: np.ndarray) -> None:
    if not math.isfinite(worth.sum().item()):
        row, call = divmod(int(worth.isfinite().byte().argmin()), worth.shape[1])
        place = ("the baseline of", "the input of", "a mix of the baseline and")[min(call, 2)]
        raise ValueError(f"f must be finite, but is {worth[row, call].item()} at {place} row {members[row]}")


def _require_additive(values: Tensor, ends: Tensor, dtype: torch.dtype) -> None:
    gaps = (ends[:, 1] - ends[:, 0] - values.sum(1)).abs()
    rounding = 4 * torch.finfo(dtype).eps * values.shape[1] * ends.abs().sum(1)
    wrong = (gaps > 1e-4 * values.abs().sum(1) + rounding).nonzero()[:, 0].tolist()
    if wrong:
        raise ValueError(
            f"method='linear' needs a linear f, but the values of row {wrong[0]} miss its prediction by "
            f"{gaps[wrong[0]].item():.3g}; use method='leverage'"
        )

"""Fit a multinomial regression, one class at a time.

Given the scores of the other classes, the multinomial likelihood of one class's score is that of a logistic regression
with an offset. So any equation can fit several classes, by block coordinate descent, and each class gets its own terms.
"""

from dataclasses import replace

import torch
from torch import Tensor

from torch_clr.equations.generalised import Generalised, NewtonFit
from torch_clr.equations.protocol import Equation, Fit, effective_rows, shares_of, trimmed_shares
from torch_clr.equations.select import Select
from torch_clr.families import Binary

_SELECTING_ROUNDS = 2  # an equation that selects would choose again in every round, and gains nothing after these
_MAX_ROUNDS, _TOLERANCE = 200, 1e-5  # for any other equation, until no probability moves by more than this
_PRIOR_ROWS = 0.4  # rows that are spread over the classes, which keeps separated or absent classes at finite scores
_SCALES = (0.5, 4.0, 43)  # the least, the greatest and the number of the factors on the scores that are tried
_MAX_OFFSET = 25.0  # a far cell can give a row a score at which its probability would round to 1
_SHIFTS = 50  # rounds of iterative proportional fitting


def class_fits(equation: Equation, y: Tensor, z: Tensor, weight: Tensor, classes: int) -> list[Fit]:
    """Return the fit of each class's score. The softmax of the scores gives the probabilities.

    The first round fits each class against all others, and later rounds fit it given their scores.

    Parameters
    ----------
    y, z : (1, N, d), (1, N)
        The last column of `y` is the intercept's ones, and `z` holds the labels from 0.
    weight : (S, N)
        The weights of segments that share out the rows.
    """
    equation = equation.for_class_scores() if isinstance(equation, Select) else equation
    binary, members = Generalised(equation, Binary()), (weight > 0).double()
    outcomes = (z == torch.arange(classes, device=z.device)[:, None]).double()
    scores, left_out, fits = torch.zeros_like(outcomes), torch.zeros_like(outcomes), {}
    for round_ in range(_SELECTING_ROUNDS if equation.keeps_totals else _MAX_ROUNDS):
        before = scores.softmax(0)
        for place in (outcomes @ weight.sum(0)).argsort(stable=True).tolist():
            others = torch.cat([scores[:place], scores[place + 1 :]])
            offset = -others.logsumexp(0, keepdim=True).clamp(-_MAX_OFFSET, _MAX_OFFSET) if round_ else None
            fit = NewtonFit(binary, y, outcomes[place, None], weight, offset)
            fits[place], scores[place] = fit.result, (fit.result.values * members).sum(0)
            if equation.keeps_totals:
                left_out[place] = (fit.left_out() * members).sum(0)
        if (scores.softmax(0) - before).abs().max() < _TOLERANCE:
            break
    if not equation.keeps_totals:
        return [fits[place] for place in range(classes)]

    share = shares_of(weight.sum(0))
    prior = _PRIOR_ROWS / effective_rows(trimmed_shares(share))
    overall = outcomes @ share + prior / classes
    targets = outcomes.lerp(shares_of(overall)[:, None], prior / (1 + prior))
    scale = _best_scale(left_out, targets, share)
    shifts = _shifts_to_totals(scale * scores, targets, members * share)
    return [_moved(fits[place], scale, shifts[place], members) for place in range(classes)]


def _best_scale(left_out: Tensor, targets: Tensor, share: Tensor) -> Tensor:
    """Return the one factor on the (T, N) leave-one-out scores `left_out` that gives the least deviance.

    `targets` (T, N) are the smoothed indicators of the classes, and `share` (N,) weighs the rows. The factor is needed
    since each class is shrunk by itself, which leaves well separated classes far less certain than they should be.
    """
    least, most, count = _SCALES
    scales = least * (most / least) ** torch.linspace(0, 1, count, dtype=share.dtype, device=share.device)
    # The scores are scaled about their means, so that the classes keep about their shares.
    mean = (left_out @ share)[:, None]
    likelihoods = [(mean.lerp(left_out, scale).log_softmax(0) * targets).sum(0) @ share for scale in scales]
    return scales[torch.stack(likelihoods).argmax()]


def _shifts_to_totals(scores: Tensor, targets: Tensor, weight: Tensor) -> Tensor:
    """Return the (T, S) shifts of the (T, N) `scores` in each segment that make the classes' totals right.

    With them, each class's predicted total in a segment equals that of its (T, N) `targets`. `weight` (S, N) has each
    segment's rows.
    """
    members, totals = (weight > 0).double(), targets @ weight.mT
    shifts = torch.zeros_like(totals)
    for _ in range(_SHIFTS):
        predicted = (scores + shifts @ members).softmax(0) @ weight.mT
        shifts = shifts + (totals / predicted).log().nan_to_num(0, 0, 0)
    return shifts


def _moved(fit: Fit, scale: Tensor, shifts: Tensor, members: Tensor) -> Fit:
    """Return the fit times `scale`, with the (S,) `shifts` added to the segments' intercepts."""
    weights = scale * fit.weights
    weights[:, -1] += shifts
    blocks = tuple(replace(each, effects=scale * each.effects) for each in fit.blocks)
    return replace(fit, weights=weights, values=scale * fit.values + shifts @ members, blocks=blocks)

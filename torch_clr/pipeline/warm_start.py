"""An earlier answer, in the terms and the batch of a new call."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_clr.data.source import Source
from torch_clr.logic.columns import Columns
from torch_clr.logic.condition import Condition
from torch_clr.logic.packed import PackedTerms
from torch_clr.logic.splits import Split
from torch_clr.logic.terms import ColumnTerms, Terms
from torch_clr.results import Candidate, Result, Start
from torch_clr.support.checks import require_finite
from torch_clr.support.records import map_tensors, take


def earlier_conditions(
    start: Start, source: Source, terms: Terms, batch: torch.Size
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The (..., K, T) indices into `terms`, their (..., K) mask, and the (..., K, d) weights if `start` has any."""
    _check_kind(start)
    layout, weights = source.layout, None
    if isinstance(start, Result):
        chosen, valid, weights = _renumbered(start, terms), start.valid, start.weights
    else:
        chosen = _indices(start.condition if isinstance(start, Candidate) else start, terms)[None]
        valid = torch.ones_like(chosen[:, 0], dtype=torch.bool)
        weights = start.weights[None] if isinstance(start, Candidate) else None
    _check_batch(valid.shape[:-1], batch)
    if weights is not None:
        if weights.shape[-1] != layout.dim:
            raise ValueError(f"start has weights for {weights.shape[-1]} predictors, but y has {layout.dim}")
        require_finite("start.weights", weights)
        weights = source.adopted(weights.detach().to(layout.device, torch.float64)).expand(*batch, -1, -1)
    return chosen.to(layout.device).expand(*batch, -1, -1), valid.to(layout.device).expand(*batch, -1), weights


def earlier_terms(start: Start, columns: Columns, k: int, max_terms: int, like: Tensor) -> tuple[PackedTerms, Tensor]:
    """The best condition of `start` on real columns, for a batch `like` this: (..., T, k) terms and their mask."""
    _check_kind(start)
    start = start.condition if isinstance(start, Candidate) else start
    if columns == Columns.boolean(len(columns)):
        start = _on_boolean_columns(start, columns)
    if isinstance(start, Condition) and (start.columns is not None or not any(start.terms)):
        terms = PackedTerms.of(Condition(start.terms, columns).terms or [()], like.device, k)
        chosen = torch.arange(len(terms), device=like.device)
    elif (
        isinstance(start, Result) and isinstance(start.terms, ColumnTerms) and len(start.terms.columns) == len(columns)
    ):
        terms, chosen = map_tensors(lambda each: each.to(like.device), (start.terms.packed, start.chosen[..., 0, :]))
    else:
        raise ValueError(f"start must be on the {len(columns)} real columns of x, and not on other or Boolean ones")
    _check_batch(chosen.shape[:-1], like.shape)
    chosen = chosen.gather(-1, (chosen < 0).argsort(dim=-1, stable=True))
    unused = take(terms.unused, chosen.clamp(min=0)) | (chosen < 0)[..., None]
    count, length = int((chosen >= 0).sum(-1).max()), int((~unused).sum(-1).max())
    if count > max_terms or length > k:
        raise ValueError(f"start has {count} terms of up to {length} literals, past max_terms={max_terms} or k={k}")
    chosen = pad(chosen, (0, max_terms - chosen.shape[-1]), value=-1)
    terms = take(terms, chosen.clamp(min=0))
    # Literals move to the first places, and the places past those that there were are empty.
    places = terms.unused.argsort(dim=-1, stable=True)
    places = pad(places, (0, k - places.shape[-1]), value=-1)
    terms = take(terms, places.clamp(min=0))
    terms = replace(terms, unused=terms.unused | (places < 0) | (chosen < 0)[..., None])
    return map_tensors(lambda each: each.expand(*like.shape, *each.shape[chosen.ndim - 1 :]), (terms, chosen >= 0))


def _on_boolean_columns(start: Result | Condition, columns: Columns) -> Result | Condition:
    """One problem's answer from the paper's search, as the search on real columns says it."""
    if isinstance(start, Result) and isinstance(start.terms, Terms) and not start.status.ndim:
        start = start.best.condition
    if isinstance(start, Condition) and start.columns is None:
        return Condition([[Split(index, "==", value) for index, value in term] for term in start.terms], columns)
    return start


def _check_kind(start: object) -> None:
    if not isinstance(start, Result | Candidate | Condition):
        raise ValueError(f"start must be a Result, a Candidate or a Condition, got {type(start).__name__}")


def _check_batch(own: torch.Size, batch: torch.Size) -> None:
    if len(own) > len(batch) or any(size not in (1, full) for size, full in zip(own[::-1], batch[::-1], strict=False)):
        raise ValueError(f"start has the batch shape {tuple(own)}, which does not broadcast to {tuple(batch)}")


def _renumbered(result: Result, terms: Terms) -> Tensor:
    """Terms are listed shortest first, so a larger k changes only the index of the last, which is always true."""
    if not isinstance(result.terms, Terms):
        raise ValueError("start is a result on real columns, but x is Boolean")
    had, has = (int(each.literals.max()) for each in (result.terms, terms))
    if had != has or len(result.terms) > len(terms):
        raise ValueError(
            f"start has terms of {result.terms.literals.shape[-1]} literals over {had} attributes, "
            f"but this call has k={terms.literals.shape[-1]} and {has}"
        )
    return result.chosen.where(result.chosen != len(result.terms) - 1, len(terms) - 1)


def _indices(condition: Condition, terms: Terms) -> Tensor:
    if condition.columns is not None:
        raise ValueError("start is a condition on real columns, but x is Boolean")
    k, found = terms.literals.shape[-1], []
    for term in condition.terms:
        codes = [index + 1 if value else -index - 1 for index, value in term] + [0] * (k - len(term))
        same = (terms.literals == terms.literals.new_tensor(codes[:k])).all(-1).nonzero()
        if len(codes) > k or not len(same):
            raise ValueError(
                f"start has the term {Condition([term])}, which is not one of at most k={k} literals over the "
                f"{int(terms.literals.max())} attributes of x"
            )
        found.append(int(same[0]))
    return terms.literals.new_tensor(found or [-1])

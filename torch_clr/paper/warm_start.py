"""Convert a user's `start`, such as an earlier result, to the terms and the batch shape of a new call."""

from itertools import product
from typing import Any

import torch
from torch import Tensor

from torch_clr.paper.results import Candidate, Result, Start
from torch_clr.rows.source import Source
from torch_clr.rules.columns import Columns
from torch_clr.rules.condition import Condition, as_condition
from torch_clr.rules.literals import PackedTerms
from torch_clr.rules.named import Disjunction
from torch_clr.rules.terms import Terms
from torch_clr.support.checks import require_finite
from torch_clr.support.tensors import map_tensors

Earlier = tuple[Tensor, Tensor, Tensor | None]


def earlier_conditions(start: Start, source: Source, terms: Terms, batch: torch.Size) -> Earlier:
    """Return the conditions of `start` on Boolean `x` as a triple, expanded to the shape `batch`.

    The triple holds their (..., K, T) indices into `terms`, a (..., K) mask that is false for padding, and their (...,
    K, d) coefficients, or None if `start` has none. A `start` that does not suit the call raises a ValueError.
    """
    _check_kind(start)
    layout, coefficients = source.layout, None
    if isinstance(start, Result):
        chosen, valid, coefficients = _renumbered(start, terms), start.valid, start.weights
    else:
        chosen = _indices(_on_attributes(start.condition if isinstance(start, Candidate) else start), terms)[None]
        valid = torch.ones_like(chosen[:, 0], dtype=torch.bool)
        coefficients = start.weights[None] if isinstance(start, Candidate) else None
    _check_batch(valid.shape[:-1], batch)
    if coefficients is not None:
        if coefficients.shape[-1] != layout.dim:
            raise ValueError(f"start has weights for {coefficients.shape[-1]} predictors, but y has {layout.dim}")
        require_finite("start.weights", coefficients)
        coefficients = source.adopted(coefficients.detach().to(layout.device, torch.float64)).expand(*batch, -1, -1)
    return chosen.to(layout.device).expand(*batch, -1, -1), valid.to(layout.device).expand(*batch, -1), coefficients


def earlier_terms(start: Start, columns: Columns, k: int, max_terms: int, like: Tensor) -> tuple[PackedTerms, Tensor]:
    """Return the best condition of `start` on real columns, as (..., max_terms, k) literals and a mask of its terms.

    The batch shape is the shape of `like`. A condition past `max_terms` or `k` raises a ValueError.
    """
    _check_kind(start)
    if isinstance(start, Result):
        own = start.status.shape
        problems = [start[place] for place in product(*map(range, own))] if own else [start]
        listed = [_on_columns(each.terms.condition(each.chosen[0].tolist()), columns) for each in problems]
    else:
        own, listed = torch.Size(), [_on_columns(start.condition if isinstance(start, Candidate) else start, columns)]
    _check_batch(own, like.shape)
    count, length = max(map(len, listed)), max(len(term) for terms in listed for term in terms)
    if count > max_terms or length > k:
        raise ValueError(f"start has {count} terms of up to {length} literals, past max_terms={max_terms} or k={k}")
    padded = [term for terms in listed for term in (*terms, *[()] * (max_terms - len(terms)))]
    active = torch.tensor([place < len(terms) for terms in listed for place in range(max_terms)], device=like.device)

    def laid_out(each: Tensor) -> Tensor:
        return each.unflatten(0, (*own, max_terms)).expand(*like.shape, max_terms, *each.shape[1:])

    return map_tensors(laid_out, (PackedTerms.of(padded, like.device, k), active))


def _on_columns(start: Condition | Disjunction | str, columns: Columns) -> tuple[tuple[Any, ...], ...]:
    """Return the terms of a condition as tuples of literals on `columns`. A condition without terms gives `((),)`."""
    is_boolean = isinstance(start, Condition) and start.columns is None
    terms = as_condition(start, columns).terms
    if is_boolean and any(literal.column not in columns.labels for term in terms for literal in term):
        raise ValueError(f"start must be on the {len(columns)} real columns of x, and not on Boolean attributes")
    return terms or ((),)


def _on_attributes(start: Condition | Disjunction | str) -> Condition:
    """Return `start` as a condition on Boolean attributes.

    A condition on real columns is converted if it only compares columns of False and True by == or !=. Any other raises
    a ValueError.
    """
    condition = as_condition(start, None)
    if (columns := condition.columns) is None:
        return condition
    for split in (split for term in condition.terms for split in term):
        if columns.labels.get(split.column) != (False, True) or split.operator not in ("==", "!="):
            raise ValueError("start is a condition on real columns, but x is Boolean")
    return Condition(
        [(each.column, bool(each.value) == (each.operator == "==")) for each in term] for term in condition.terms
    )


def _check_kind(start: object) -> None:
    if not isinstance(start, Start):
        raise ValueError(f"start must be a Result, a Candidate or a Condition, got {type(start).__name__}")


def _check_batch(own: torch.Size, batch: torch.Size) -> None:
    if len(own) > len(batch) or any(size not in (1, full) for size, full in zip(own[::-1], batch[::-1], strict=False)):
        raise ValueError(f"start has the batch shape {tuple(own)}, which does not broadcast to {tuple(batch)}")


def _renumbered(result: Result, terms: Terms) -> Tensor:
    """Return the conditions of an earlier `result` as indices into the new `terms`.

    Terms are listed shortest first, so a larger k changes only the index of the last, which is always true.
    """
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
    """Return the index in `terms` of each term of `condition`, or [-1] if it has none. An unknown term raises."""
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

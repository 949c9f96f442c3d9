"""The base class of `PaperSearch` and `ColumnSearch`, with the settings that both have."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from inspect import signature
from typing import Any

from torch import Tensor, nn

from torch_clr.equations.protocol import Equation
from torch_clr.paper.list_regression import ListRegression
from torch_clr.paper.results import Start
from torch_clr.rows.inputs import Inputs
from torch_clr.rows.patterns import PatternSums
from torch_clr.rows.source import Layout
from torch_clr.rules.columns import Columns
from torch_clr.support.checks import require_count, require_positive

STARTS = ("list", "term_weights", "term_fits")
BETA = 0.025
RowData = Mapping[str, Tensor]
# The seed of a call comes from the module, so a seed for list regression would do nothing.
CONSTANTS = tuple(name for name in signature(ListRegression).parameters if name != "seed")


@dataclass(frozen=True, eq=False)
class Call:
    """What one call of `ConditionalLinearRegression` gives its search, besides the rows.

    `equation` fits given rows, and None means least squares. `mu` is the least share of the rows to cover. `start` is
    an earlier result or a condition to start from.
    """

    equation: Equation | None
    mu: Tensor
    seed: int
    start: Start | None


class Search(nn.Module):
    """The base of the searches for one rule. A search holds its settings and the stages that it runs.

    `ConditionalLinearRegression` calls it as `search(source, call)`.
    """

    # Without columns, `x` is Boolean.
    columns: Columns | None = None
    max_terms: int | None
    list_regression: nn.Module | None
    # The constructors derive these from several arguments, so a pickle holds them as they are.
    _stored_settings: tuple[str, ...] = ("max_terms", "beta", "starts", "list_regression")

    def __init__(self, k: int, max_candidates: int, max_search_rows: int, memory_limit: float, progress: bool) -> None:
        super().__init__()
        for name, count in {"k": k, "max_candidates": max_candidates, "max_search_rows": max_search_rows}.items():
            require_count(name, count)
        require_positive("memory_limit", memory_limit)
        self.k, self.max_candidates, self.max_search_rows = k, max_candidates, max_search_rows
        self.memory_limit, self.progress = memory_limit, progress

    def _inputs(self, x: Tensor, y: Tensor, z: Tensor, weight: Tensor | None, **others: Any) -> Inputs:
        """Return one chunk of rows, with its types and shapes checked."""
        raise NotImplementedError

    def _admit(self, layout: Layout, mu: Tensor) -> None:
        """Raise a ValueError if a problem with these shapes is too large for the search's limits."""
        raise NotImplementedError

    def _sums(self, call: Call) -> PatternSums:
        """Return the accumulator that sums the rows by their pattern of `x`. By default it is switched off."""
        return PatternSums(wanted=False)

    @property
    def _takes_offsets(self) -> bool:
        """Whether `y` and `z` may be centred for accuracy. A user's own objective needs them uncentred."""
        return True

    @property
    def lists(self) -> bool:
        """Whether list regression runs."""
        return self.list_regression is not None and set(self.starts) != {"term_fits"}

    def _drop_list_regression(self) -> None:
        """Remove the stage of list regression. A submodule that is merely set to None would still be printed."""
        del self.list_regression
        self.list_regression = None

    def _set_starts(
        self, starts: Sequence[str], stage: nn.Module | bool | None, given: dict[str, Any], defaults: dict[str, Any]
    ) -> None:
        """Check and set the attributes `starts` and `list_regression`.

        `stage` is the user's argument `list_regression`: a module to use as it is, False to leave list regression out,
        or else None or True for a `ListRegression` that is built from the keywords `given` and their `defaults`. A
        keyword that would have no effect raises a ValueError. The default solver is removed from `given` in place.
        """
        refuse_unknown(type(self), given, CONSTANTS)
        if not starts or not set(starts) <= set(STARTS):
            raise ValueError(f"starts must be some of {STARTS}, got {starts!r}")
        if stage is False and "term_fits" not in starts:
            raise ValueError(f"with list_regression=False, starts must have 'term_fits', got {starts!r}")
        if given["solver"] == "native":
            del given["solver"]
        self.starts = ("term_fits",) if stage is False else tuple(starts)
        is_own = stage is not None and not isinstance(stage, bool)
        if is_own and given.keys() - {"beta"}:
            raise ValueError(f"with list_regression=, give it the solver and the constants: got {given}")
        if set(self.starts) == {"term_fits"}:
            if idle := [*given, *["list_regression"] * is_own]:
                raise ValueError(
                    f"{' and '.join(idle)} would have no effect, since no start comes from list regression"
                )
            self.list_regression = None
        elif isinstance(stage, bool | None):
            self.list_regression = ListRegression(**defaults | given)
        elif given:
            raise ValueError(f"{' and '.join(given)} would have no effect, since list_regression= brings its own")
        else:
            self.list_regression = stage


def refuse_unknown(owner: type, given: dict[str, Any], others: Sequence[str]) -> None:
    """Raise a `TypeError` if a keyword in `given` is neither an argument of the class `owner` nor among `others`."""
    known = [*signature(owner).parameters, *others]
    for name in given.keys() - set(known):
        hint = "".join(f". Did you mean {close!r}?" for close in get_close_matches(name, known, 1))
        raise TypeError(f"{owner.__name__} got an unexpected keyword argument {name!r}{hint}")

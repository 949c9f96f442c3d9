"""The module that users call: it checks the arguments, opens the data and hands it to the search."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import fields, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from torch_clr.boolean_path import STARTS, BooleanPath
from torch_clr.column_path import OBJECTIVES, ColumnPath
from torch_clr.data.collectives import Ranks
from torch_clr.data.inputs import Inputs
from torch_clr.data.source import Source
from torch_clr.equations.huber import Huber
from torch_clr.equations.protocol import Equation
from torch_clr.logic.columns import Columns
from torch_clr.logic.terms import TERM_LIMIT
from torch_clr.results import Result, Start, in_dtype, warn_about
from torch_clr.search.policy import SearchPolicy
from torch_clr.solvers import Solver, StructuredSolver
from torch_clr.stages.cover import GreedyCover
from torch_clr.stages.list_regression import ListRegression
from torch_clr.stages.refit import Refit
from torch_clr.stages.soft_cover import SoftCover
from torch_clr.support.checks import require_count, require_positive, require_seed, require_share
from torch_clr.support.transforming import refuse_vmap, uncompiled

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

Chunks = Iterable[Sequence[Tensor]]


class ConditionalLinearRegression(nn.Module):
    """Find k-DNF conditions that hold on a share μ of the rows, each with a linear rule that fits well there.

    Parameters
    ----------
    mu : float or Tensor
        The share of the rows' weight to cover. A tensor's dimensions are batch dimensions.
    k : int, optional
        The most literals in a term: by default 2, or 3 with `columns`.
    solver : "native", "cvxpylayers" or a Solver
    seed : int
        Makes each call a pure function of its inputs.
    columns : Columns, optional
        Describes an `x` of real columns, with NaN in missing cells and codes for categories. Otherwise it is Boolean.
    max_terms : int, optional
        The most terms in a condition: by default any number, or 4 with `columns`.
    objective : "error" or "gain"
        Look for the rows with the least mean cost, or for those that gain most from an equation of their own.
    policy : SearchPolicy, optional
        The tuning values of the search on real columns.
    equation : Equation, optional
        How a condition's rows are fitted, and what each costs: see `clr.equations`. By default, least squares,
        or `Huber()` with `columns`.
    list_regression, cover, refit : nn.Module, optional
        Stand-ins for `ListRegression(solver)`, `GreedyCover()` and `Refit()`. `list_regression=False` leaves it out.
    polishing : nn.Module, optional
        Such as `Polishing()`. It sharpens the list and the terms' own fits, and its points are further starts.
    temperature : float, optional
        Turns on the relaxed mode, with `soft_cover = SoftCover(temperature)`. Then `x` may be soft, in [0, 1].
    beta : float
        β. Terms with less than βμN of the weight are deleted.
    starts : sequence of "list", "term_weights", "term_fits"
        Where covers start: Algorithm 4's list, its assigned ŵ, each term's own fit. Without the first two, list
        regression is left out.
    max_candidates : int
        K, the length of the list.
    max_list_terms : int
        With more terms, list regression gets a screened subset. The cover still sees them all.
    max_search_rows : int
        Where the patterns of `x` are too many to keep, the search sees a sample of this many rows.
    sketch : float, optional
        Build the loss matrices from a Hadamard sketch with this share of the rows. It pays only for very wide `y`.
    term_limit, memory_limit : int, float
        A problem with more terms, or more GB of loss matrices, is refused.
    progress : bool
        Show bars if standard error is a terminal.
    **constants
        The paper's constants, passed to `ListRegression`: `radius`, `final_radius`, `spectral_bound` and others.

    Examples
    --------
    >>> from torch_clr.datasets import planted
    >>> data = planted(rows=2000, attributes=4, dim=2, n_terms=2)
    >>> best = ConditionalLinearRegression(mu=0.5)(data.x, data.y, data.z).best
    >>> best.condition == data.condition, best.coverage.item()
    (True, 0.5)
    """

    def __init__(
        self,
        mu: float | Tensor,
        k: int | None = None,
        solver: str | Solver = "native",
        seed: int = 0,
        *,
        columns: Columns | None = None,
        max_terms: int | None = None,
        objective: str = "error",
        policy: SearchPolicy | None = None,
        equation: Equation | None = None,
        list_regression: nn.Module | bool | None = None,
        polishing: nn.Module | None = None,
        cover: nn.Module | None = None,
        refit: nn.Module | None = None,
        temperature: float | None = None,
        beta: float = 0.025,
        starts: Sequence[str] = STARTS,
        max_candidates: int = 20,
        max_list_terms: int = 256,
        max_search_rows: int = 2**15,
        sketch: float | None = None,
        term_limit: int = TERM_LIMIT,
        memory_limit: float = 2.0,
        progress: bool = True,
        **constants: Any,
    ) -> None:
        super().__init__()
        k = (2 if columns is None else 3) if k is None else k
        _check_column_search(columns, objective, policy)
        if on_columns := columns is not None or objective != "error":
            boolean = {
                "polishing": polishing,
                "cover": cover,
                "refit": refit,
                "temperature": temperature,
                "sketch": sketch,
            }
            if given := [name for name, value in boolean.items() if value is not None]:
                raise ValueError(
                    f"{given[0]} is for the paper's search, and can't be set with columns or this objective"
                )
            max_terms, equation = 4 if max_terms is None else max_terms, Huber() if equation is None else equation
        elif cover is not None and max_terms is not None:
            raise ValueError("with cover=, give it max_terms")
        counts = {
            "max_terms": 1 if max_terms is None else max_terms,
            "max_candidates": max_candidates,
            "max_list_terms": max_list_terms,
            "max_search_rows": max_search_rows,
        }
        for name, count in {"k": k, "term_limit": term_limit, **counts}.items():
            require_count(name, count)
        for name, share in {"mu": mu, "beta": beta, "sketch": 1 if sketch is None else sketch}.items():
            require_share(name, share)
        require_seed("seed", seed)
        require_positive("memory_limit", memory_limit)
        if not starts or not set(starts) <= set(STARTS):
            raise ValueError(f"starts must be some of {STARTS}, got {starts!r}")
        if equation is not None and not isinstance(equation, Equation):
            raise ValueError(f"equation must be an instance of clr.equations.Equation, got {equation!r}")
        if list_regression is False:
            if "term_fits" not in starts:
                raise ValueError(f"with list_regression=False, starts must have 'term_fits', got {starts!r}")
            starts = ("term_fits",)
        if list_regression is None or isinstance(list_regression, bool):
            if on_columns:
                # A start is refitted at once, so it needs few digits and few levels.
                solver = StructuredSolver(tolerance=0.1, differentiable=False) if solver == "native" else solver
                constants = {"max_levels": 3, "decompositions": 5, "retries": None, **constants}
            list_regression = ListRegression(solver, beta=beta, progress=progress and not on_columns, **constants)
        elif constants or solver != "native":
            raise ValueError(
                f"with list_regression=, give it the solver and the constants: got {solver!r}, {constants}"
            )
        self.columns, self.max_terms, self.objective = columns, max_terms, objective
        self.policy = SearchPolicy() if policy is None else policy
        self.equation, self.list_regression, self.polishing = equation, list_regression, polishing
        self.cover = GreedyCover(max_terms) if cover is None else cover
        self.refit = Refit() if refit is None else refit
        self.soft_cover = None if temperature is None else SoftCover(temperature)
        # `mu` is no buffer: `.half()` must not round it.
        self.mu, self.k, self.seed, self.beta, self.starts = mu, k, int(seed), beta, tuple(starts)
        self.max_candidates, self.max_list_terms, self.max_search_rows = max_candidates, max_list_terms, max_search_rows
        self.sketch, self.term_limit, self.memory_limit, self.progress = sketch, term_limit, memory_limit, progress

    @uncompiled
    def forward(
        self,
        x: Tensor,
        y: Tensor,
        z: Tensor,
        sample_weight: Tensor | None = None,
        *,
        mu: float | Tensor | None = None,
        start: Start | None = None,
        blocks: Tensor | None = None,
        generator: torch.Generator | None = None,
        process_group: "ProcessGroup | None" = None,
    ) -> Result:
        """Solve one problem, or a batch: leading dimensions broadcast.

        Parameters
        ----------
        x : (..., N, n)
            Boolean, or real as `columns` describes.
        y : (..., N, d)
            No intercept is added: append a column of ones for one.
        z, sample_weight : (..., N)
        mu : float or (...), optional
            In place of the module's.
        start : Result, Candidate or Condition, optional
            An earlier answer. Covers start from it too, and its conditions compete with those that they find.
        blocks : (..., N) integer, optional
            With `columns`, labels of related rows, such as one shop's. The search holds those out together.
        generator : torch.Generator, optional
            Fresh draws, in place of the seed's.
        process_group : ProcessGroup, optional
            Each rank passes its own rows, and all return the result for the rows together.
        """
        ranks = Ranks(process_group, x.device if isinstance(x, Tensor) else None)
        if self.soft_cover is None:
            read = partial(self._inputs, x, y, z, sample_weight, blocks=blocks)
            return self._run(lambda: [read()], mu, start, generator, ranks, has_blocks=blocks is not None)
        if process_group is not None:
            raise ValueError("the relaxed mode needs all rows in one process: drop temperature or process_group")
        soft = Inputs.of(x, y, z, sample_weight, soft=True)
        return self._run(lambda: [replace(soft, x=soft.x > 0.5)], mu, start, generator, ranks, soft=soft)

    @uncompiled
    def stream(
        self,
        chunks: Chunks | Callable[[], Chunks],
        *,
        mu: float | Tensor | None = None,
        start: Start | None = None,
        generator: torch.Generator | None = None,
        process_group: "ProcessGroup | None" = None,
    ) -> Result:
        """As `forward`, in a few passes and in memory that doesn't grow with the rows.

        `chunks` yields `(x, y, z)` or `(x, y, z, sample_weight)` and can be read again: a `DataLoader`, a list, or a
        function that returns an iterator.
        """

        def read() -> Iterator[Inputs]:
            if self.soft_cover is not None:
                raise ValueError("the relaxed mode needs all rows in memory: drop temperature, or call the module")
            if isinstance(chunks, Iterator):
                raise ValueError("chunks is an iterator, which can be read only once: pass a function that returns it")
            for chunk in chunks() if callable(chunks) else chunks:
                if not isinstance(chunk, Sequence) or len(chunk) not in (3, 4):
                    raise ValueError(f"chunks must yield (x, y, z) or (x, y, z, sample_weight), got {chunk!r:.80}")
                yield self._inputs(*chunk)

        return self._run(read, mu, start, generator, Ranks(process_group), streaming=True)

    def extra_repr(self) -> str:
        return f"mu={self.mu}, k={self.k}, seed={self.seed}"

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Release 0.1 lacked these. A plain attribute would hide a module of the same name.
        added = {"columns": None, "max_terms": None, "objective": "error", "policy": SearchPolicy(), "equation": None}
        added["polishing"] = None
        super().__setstate__({name: value for name, value in added.items() if name not in state["_modules"]} | state)

    def _inputs(
        self, x: Tensor, y: Tensor, z: Tensor, weight: Tensor | None = None, *, blocks: Tensor | None = None
    ) -> Inputs:
        inputs = Inputs.of(x, y, z, weight, real=self.columns is not None)
        if self.columns is not None:
            self.columns.check(x)
        elif self.objective != "error":
            inputs = Inputs.of(x, y, z, weight, real=True)
        elif blocks is not None:
            raise ValueError("blocks guide only the search on real columns: give the module columns=, or drop them")
        return inputs if blocks is None else inputs.with_labels("blocks", blocks)

    def _run(
        self,
        read: Callable[[], Iterable[Inputs]],
        mu: float | Tensor | None,
        start: Start | None,
        generator: torch.Generator | None,
        ranks: Ranks,
        *,
        soft: Inputs | None = None,
        streaming: bool = False,
        has_blocks: bool = False,
    ) -> Result:
        share = _agreed_share(self.mu if mu is None else mu, ranks)
        seed = self.seed
        if generator is not None:
            seed = ranks.gather(lambda: int(torch.randint(2**62, (), generator=generator, device=generator.device)))[0]
        on_columns = self.columns is not None or self.objective != "error"
        kind = ColumnPath if on_columns else BooleanPath
        path = kind(**{field.name: getattr(self, field.name) for field in fields(kind)})
        takes_offsets = self.equation is None or self.equation.takes_offsets
        admit = partial(path.admit, mu=share)
        source = Source(read, admit, ranks, path.sums(seed), self.progress and streaming, takes_offsets)
        if isinstance(path, BooleanPath):
            result = path.search(source, share, seed, start, soft)
        else:
            columns = self.columns or Columns.boolean(source.layout.attributes - has_blocks)
            result = replace(path, columns=columns).search(source, share, seed, start, has_blocks)
        result = in_dtype(result, source.layout.dtype)
        warn_about(result.status)
        return result


def _check_column_search(columns: object, objective: object, policy: object) -> None:
    for name, value, kind in (("columns", columns, Columns), ("policy", policy, SearchPolicy)):
        if value is not None and not isinstance(value, kind):
            raise ValueError(f"{name} must be an instance of clr.{kind.__name__}, got {value!r:.80}")
    if objective not in tuple(OBJECTIVES):
        raise ValueError(f"objective must be {' or '.join(map(repr, OBJECTIVES))}, got {objective!r}")
    if policy is not None and columns is None and objective == "error":
        raise ValueError("policy tunes the search on real columns: give columns= too")


def _agreed_share(mu: float | Tensor, ranks: Ranks) -> Tensor:
    """`mu` in float64, once every rank has checked it."""
    refuse_vmap("the search", mu)

    def checked() -> Any:
        require_share("mu", mu)
        return mu.tolist() if isinstance(mu, Tensor) else mu

    first, *others = ranks.gather(checked)
    if any(other != first for other in others):
        raise ValueError(f"mu must be the same on every rank, got {[first, *others]}")
    if not isinstance(mu, Tensor):
        return torch.tensor(float(mu), dtype=torch.float64, device="cpu")
    # In float32, 0.3 is a little over 0.3, and a condition on exactly that share would fall short of it.
    inexact = mu.is_floating_point() and mu.dtype != torch.float64
    return (mu.double() * (1 - torch.finfo(mu.dtype).eps / 2)).where(mu < 1, 1) if inexact else mu.double()

"""`ConditionalLinearRegression`, which checks a call's arguments and hands the rows to a search for one rule."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from inspect import signature
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from torch_clr.equations import Equation, Generalised, default_equation
from torch_clr.families import Family, Normal, family_of
from torch_clr.paper.base_search import CONSTANTS, Call, RowData, Search, refuse_unknown
from torch_clr.paper.paper_search import PaperSearch
from torch_clr.paper.results import ADVICE, Result, Start, delivered
from torch_clr.rows.inputs import Inputs
from torch_clr.rows.source import Chunks, Ranks, Source, own_cost, read_chunks, source_equation
from torch_clr.search.one_rule.column_search import ColumnSearch
from torch_clr.search.problems import share_in_float64
from torch_clr.solvers import Solver
from torch_clr.stored.pickles import public
from torch_clr.support.checks import require_seed, require_share
from torch_clr.support.status import warn_of_flags
from torch_clr.support.transforming import refuse_vmap, uncompiled

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_OF_PAPER, _OF_COLUMNS = (set(signature(each).parameters) - {"constants"} for each in (PaperSearch, ColumnSearch))


@public("torch_clr")
class ConditionalLinearRegression(nn.Module):
    """Find k-DNF conditions that hold on a share μ of the rows, each with a linear rule that fits well there.

    Parameters
    ----------
    mu : float or Tensor
        The share of the rows' weight to cover. A tensor's dimensions are batch dimensions.
    seed : int
        Makes each call a pure function of its inputs.
    search : PaperSearch or ColumnSearch, optional
        The search, with its settings. By default it is `PaperSearch()`, which takes a Boolean `x`.
    equation : Equation, optional
        How a condition's rows are fitted, and what each costs: see `clr.equations`. By default it is least squares in
        the paper's search, and on real columns `Huber()` or, where the cost is a deviance, a fit that keeps totals.
    family : str or Family
        The kind of target: "normal", "lognormal", "binary", "poisson", "gamma", "tweedie", or an object from
        `clr.families`. The weights are on its link's scale. With the first two a row's cost is the equation's, on that
        scale. With the others it is the deviance, and the search must be a `ColumnSearch`.
    k, solver, **settings
        A short way to write `search=`. With `columns`, or an objective other than "error", they are the settings of a
        `ColumnSearch`, and otherwise those of a `PaperSearch`. Read and set them on the search, as in `model.search.k`.

    Raises
    ------
    ValueError
        If a setting is out of its range, would have no effect, belongs to the other search or is given beside `search`.
    TypeError
        If a keyword is unknown.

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
        search: Search | None = None,
        family: str | Family = "normal",
        equation: Equation | None = None,
        **settings: Any,
    ) -> None:
        super().__init__()
        refuse_unknown(ConditionalLinearRegression, settings, [*sorted(_OF_PAPER | _OF_COLUMNS), *CONSTANTS])
        settings = {"k": k, "solver": None if solver == "native" else solver, **settings}
        # None leaves a setting to the search. Only among the constants is it a value, as in `retries=None`.
        unset = {name for name in _OF_PAPER | _OF_COLUMNS if settings.get(name) is None}
        settings = {name: value for name, value in settings.items() if name not in unset}
        if search is None:
            search = _search_with(settings)
        elif not isinstance(search, Search):
            raise ValueError(f"search must be a clr.PaperSearch or a clr.ColumnSearch, got {search!r:.80}")
        elif settings:
            raise ValueError(f"{' and '.join(settings)} would have no effect beside search=, which holds its settings")
        require_share("mu", mu)
        require_seed("seed", seed)
        if equation is not None and not isinstance(equation, Equation):
            raise ValueError(f"equation must be an instance of clr.equations.Equation, got {equation!r}")
        self.family = family = family_of(family)
        if isinstance(equation, Generalised):
            if family not in (Normal(), equation.family):
                raise ValueError(f"family is {family.name}, but the equation is for {equation.family.name}")
            self.family = equation.family
        self.equation = default_equation(family) if equation is None and isinstance(search, ColumnSearch) else equation
        # `mu` is no buffer: `.half()` must not round it.
        self.search, self.mu, self.seed = search, mu, int(seed)
        self._equation_on_link()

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
        exposure: Tensor | None = None,
        blocks: Tensor | None = None,
        row_data: RowData | None = None,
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
        start : Result, Candidate, Condition or text, optional
            An earlier answer. Covers start from it too, and its conditions compete with those that they find. Named
            columns are matched by name.
        exposure : (..., N), optional
            For counts and amounts, what each row's prediction is proportional to, such as its years of cover.
        blocks : (..., N) integer, optional
            With `columns`, labels of related rows, such as one shop's. The search holds those out together.
        row_data : dict of (..., N), optional
            The further values for each row that the search's `Objective` names, such as a treatment.
        generator : torch.Generator, optional
            The source of random numbers for this call, in place of the seed.
        process_group : ProcessGroup, optional
            Each rank passes its own rows, and all return the result for the rows together.

        Returns
        -------
        Result
            Each problem's candidates, best first. Their weights and losses are differentiable in `y`, `z` and the
            rows' weights. A problem that went wrong has flags in `status`, each of which gives a `FitWarning`.

        Raises
        ------
        ValueError
            If a tensor has the wrong shape, dtype or values, or the problem is past one of the search's limits.

        Notes
        -----
        `y` and `z` must be finite, and at most 1e50 in size. Constant, duplicated and collinear columns are valid. With
        a column of ones in `y`, the other columns and `z` may be far from 0, as timestamps are: a large offset is taken
        out for the search, and the paper's constants then refer to the centred problem. In the paper's search a whole
        `sample_weight` acts as that many copies of the row. `ColumnSearch` ignores the weights' scale.

        Each problem of a batch gets the result that it would alone, up to rounding. On Boolean `x` there are two
        exceptions: a sketch depends on the batch's shape, and the distinct rows of `x` are counted over the whole
        batch.

        Outputs take the inputs' device, and the dtype of `y` and `z`. Solves run in float64, whatever autocast says.
        Random draws are made on the CPU, so a seed means the same on every device. A small search holds PyTorch to one
        thread, and then restores the setting.

        Gradients hold the discrete choices fixed, and reach the rows of weight 0 too. With exactly collinear
        predictors, the gradient of `loss` is sound but that of `weights` is not. On a GPU, gradients repeat to the last
        bit only under `torch.use_deterministic_algorithms(True)`.

        With a `process_group`, shards may be uneven or empty, and bad input on one rank raises on all. If one rank
        calls `backward`, all must, so a rank without rows passes empty tensors that require gradients. The backward
        pass sums over the ranks, so an encoder in `DistributedDataParallel`, which averages, takes the steps of one
        process. For `stream` over NCCL, first call `torch.cuda.set_device`.
        """
        ranks = Ranks(process_group, x.device if isinstance(x, Tensor) else None)
        read = partial(self._inputs, x, y, z, sample_weight, exposure, row_data, blocks=blocks)
        if getattr(self.search, "soft_cover", None) is None:
            return self._run(lambda: [read()], mu, start, generator, ranks)
        if process_group is not None:
            raise ValueError("the relaxed mode needs all rows in one process: drop temperature or process_group")
        soft = read()
        soft.check_values()
        return self._run(lambda: [replace(soft, x=soft.x > 0.5)], mu, start, generator, ranks, soft)

    if TYPE_CHECKING:
        __call__ = forward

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
        """Solve the problems of `forward` from chunks of rows, in a few passes and in memory that doesn't grow.

        `chunks` yields `(x, y, z)`, followed by as many of `sample_weight`, `exposure` and `row_data` as are needed, of
        which any may be None. It must be readable again: a `DataLoader`, a list, or a function that returns an
        iterator. It returns and raises as `forward` does.
        """

        def read() -> Iterator[Inputs]:
            if getattr(self.search, "soft_cover", None) is not None:
                raise ValueError("the relaxed mode needs all rows in memory: drop temperature, or call the module")
            yield from read_chunks(chunks, self._inputs, "row_data")

        return self._run(read, mu, start, generator, Ranks(process_group), streaming=True)

    def __setattr__(self, name: str, value: Any) -> None:
        """Refuse a setting of the search, which nothing would read here. A subclass may use such a name as its own."""
        if name in _OF_PAPER | _OF_COLUMNS and type(self) is ConditionalLinearRegression:
            raise AttributeError(f"{name} is a setting of the search: assign to model.search.{name}")
        super().__setattr__(name, value)

    def extra_repr(self) -> str:
        return f"mu={self.mu}, seed={self.seed}" + f", family={self.family!r}" * (self.family != Normal())

    def _inputs(
        self,
        x: Tensor,
        y: Tensor,
        z: Tensor,
        weight: Tensor | None = None,
        exposure: Tensor | None = None,
        row_data: RowData | None = None,
        **more: Any,
    ) -> Inputs:
        """Return one chunk of rows with its shapes checked."""
        return self.search._inputs(x, y, z, weight, family=self.family, exposure=exposure, row_data=row_data, **more)

    def _equation_on_link(self) -> Equation | None:
        """Return the equation that the search fits, or None for least squares.

        A family that the search can't fit raises a ValueError.
        """
        equation, family = self.equation, self.family
        if not family.is_quadratic and (equation is None or not isinstance(self.search, ColumnSearch)):
            raise ValueError(
                f"the paper's search needs squared errors, and can't fit the {family.name} family: "
                "pass search=clr.ColumnSearch(columns), with None for the columns of a Boolean x"
            )
        return None if equation is None else source_equation(equation, family)

    def _run(
        self,
        read: Callable[[], Iterable[Inputs]],
        mu: float | Tensor | None,
        start: Start | None,
        generator: torch.Generator | None,
        ranks: Ranks,
        *soft: Inputs,
        streaming: bool = False,
    ) -> Result:
        """Run the search on the chunks that `read` yields, and return its result in the inputs' dtype.

        `soft` is empty unless the search has a temperature. Then it holds the rows with their soft `x`, which `read`
        yields rounded. Each flag in the result's status gives a warning.
        """
        share = _agreed_share(self.mu if mu is None else mu, ranks)
        seed = self.seed
        if generator is not None:
            seed = ranks.gather(lambda: int(torch.randint(2**62, (), generator=generator, device=generator.device)))[0]
        search, call = self.search, Call(self._equation_on_link(), share, seed, start)
        takes_offsets = search._takes_offsets and (call.equation is None or call.equation.takes_offsets)
        admit = partial(search._admit, mu=share)
        source = Source(
            read, admit, ranks, search._sums(call), search.progress and streaming, takes_offsets, self.family
        )
        layout, cost = source.layout, own_cost(self.equation, self.family)
        result = delivered(search(source, call, *soft), layout.dtype, self.family, layout.has_exposure, cost)
        warn_of_flags(result.status, ADVICE)
        return result


def _search_with(settings: dict[str, Any]) -> Search:
    """Return the search that these settings ask for."""
    if "columns" in settings or settings.get("objective", "error") != "error":
        if foreign := sorted(settings.keys() & _OF_PAPER - _OF_COLUMNS):
            raise ValueError(f"{foreign[0]} is for the paper's search, and can't be set with columns or this objective")
        return ColumnSearch(**dict[str, Any](columns=None) | settings)
    if "policy" in settings:
        raise ValueError("policy tunes the search on real columns: give columns= too")
    return PaperSearch(**{name: value for name, value in settings.items() if name != "objective"})


def _agreed_share(mu: float | Tensor, ranks: Ranks) -> Tensor:
    """Return `mu` in float64, after checking that it is a valid share, and the same in every process."""
    refuse_vmap("the search", mu)

    def checked() -> Any:
        require_share("mu", mu)
        return mu.tolist() if isinstance(mu, Tensor) else mu

    first, *others = ranks.gather(checked)
    if any(other != first for other in others):
        raise ValueError(f"mu must be the same on every rank, got {[first, *others]}")
    return share_in_float64(mu)

"""The layer itself: its arguments, and what a call does in each mode."""

import math
import warnings
from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal, cast

import torch
from torch import Tensor, nn
from torch import distributed as dist
from torch.nn.functional import pad

from torch_clr.data.collectives import Ranks
from torch_clr.equations.quadratic import LeastSquares, Ridge, is_quadratic
from torch_clr.layer.batches import Batch
from torch_clr.layer.descent import balanced_error, collapse
from torch_clr.layer.margins import drawn_back
from torch_clr.layer.revision import Contest
from torch_clr.layer.state import PaddedGate, RecentRows, RunningFits
from torch_clr.logic.columns import Columns
from torch_clr.logic.condition import Condition
from torch_clr.pipeline import ConditionalLinearRegression
from torch_clr.support.checks import require_count, require_share, require_tensor
from torch_clr.support.notices import FitWarning
from torch_clr.support.transforming import transformed

_SOLVE_EVERY = 4  # steps. The solve and the push against collapse cost as much as all else in a step
_ROOM_FOR_TERMS = 8
_ROOM_FOR_CODES = 32  # in a set, for a column whose categories are not listed


@dataclass(frozen=True, eq=False)
class LayerOutput:
    """What `ConditionalLinear` returns.

    Attributes
    ----------
    prediction : (...)
        The equation's value on every row, in the dtype of the features. It is meant for the covered rows.
    covered : (...) bool
    loss : () or None
        In training mode, the loss to descend. In eval mode, the mean squared error of the covered rows, 0 if there are
        none, and None without `z`.
    """

    prediction: Tensor
    covered: Tensor
    loss: Tensor | None


torch.export.register_dataclass(LayerOutput, serialized_type_name="torch_clr.LayerOutput")


class ConditionalLinear(nn.Module):
    """A head that keeps a condition on `x`, and a linear equation in the features for the rows where it holds.

    Like `BatchNorm`, it learns from the batches that it sees in training mode, and is fixed in eval mode. It has no
    parameters: the equation is solved from running loss matrices, and the condition is searched for among recent rows.

    Parameters
    ----------
    columns : Columns, int or None
        The real columns of `x`. For Boolean `x`, its number of attributes, or None to leave that to the first batch.
    in_features : int
        The intercept is added to these.
    mu : float
        The share of the rows to cover.
    equation : LeastSquares, Ridge or Sparse, optional
        By default `Ridge()`.
    condition : Condition, optional
        The one to begin with. By default every row is covered until the first search.
    warmup, search_every : int
        The steps before the first search, and between searches: by default 100 for Boolean `x`, and 400 for real
        columns, whose search costs more. With `search_every=None`, only `search()` searches.
    min_gain : float
        A new condition must lower the error by this share, and by more than luck would, unless the old one has lost
        its coverage.
    memory : int
        The rows kept for the search.
    momentum : float
        The share of the running loss matrices that a batch replaces. A small batch replaces less.
    outside : float
        The weight in the loss of a second fit, on all rows. It keeps their features fit to be judged by a search.
    spread : float
        The strength of the push against directions in which the features have a variance under 0.01.
    process_group : ProcessGroup or False, optional
        The ranks that pool their batches and keep one state: by default all, once `torch.distributed` is initialised.
        Each must then call the layer at every training step. False keeps this process to itself.
    **settings
        For the search, a `ConditionalLinearRegression`: `k`, `seed` and others.

    Examples
    --------
    >>> from torch_clr.datasets import planted
    >>> data = planted(rows=600, attributes=3, dim=2, n_terms=2)
    >>> layer = ConditionalLinear(3, in_features=2, mu=0.45, warmup=1)
    >>> for rows in torch.arange(600).split(300):
    ...     loss = layer(data.x[rows], data.y[rows], data.z[rows]).loss
    >>> torch.equal(layer.eval()(data.x, data.y).covered, data.condition(data.x))
    True
    """

    steps: Tensor

    def __init__(
        self,
        columns: Columns | int | None,
        in_features: int,
        mu: float,
        *,
        equation: LeastSquares | None = None,
        condition: Condition | None = None,
        warmup: int = 100,
        search_every: int | Literal["auto"] | None = "auto",
        min_gain: float = 0.05,
        memory: int = 2048,
        momentum: float = 0.2,
        outside: float = 0.5,
        spread: float = 0.1,
        process_group: "dist.ProcessGroup | bool | None" = None,
        **settings: Any,
    ) -> None:
        super().__init__()
        self.columns = columns if isinstance(columns, Columns) else None
        width = len(columns) if isinstance(columns, Columns) else columns
        if search_every == "auto":
            search_every = 100 if self.columns is None else 400
        counts = {"columns, if it is no Columns,": width, "search_every": search_every}
        for name, count in {key: 1 if count is None else count for key, count in counts.items()}.items():
            require_count(name, count)
        for name, count in {"in_features": in_features, "warmup": warmup, "memory": memory}.items():
            require_count(name, count)
        for name, share in {"mu": mu, "min_gain": min_gain, "outside": outside, "spread": spread}.items():
            if not isinstance(share, Real) or not 0 <= share <= 1:
                raise ValueError(f"{name} must be a number from 0 to 1, got {share!r}")
        require_share("momentum", momentum)
        equation = Ridge() if equation is None else equation
        if not isinstance(equation, LeastSquares) or not is_quadratic(equation):
            raise ValueError(
                f"equation must be one that loss matrices can fit: LeastSquares, Ridge or Sparse, got {equation!r}"
            )
        if settings.get("objective", "error") != "error":
            raise ValueError(f"objective must be 'error', which the layer's loss lowers, got {settings['objective']!r}")
        settings = {"progress": False, "list_regression": False, **settings}
        self.searcher = ConditionalLinearRegression(mu, columns=self.columns, equation=equation, **settings)
        self.in_features, self.mu, self.warmup, self.search_every = in_features, mu, warmup, search_every
        self.min_gain, self.outside, self.spread, self.process_group = min_gain, outside, spread, process_group
        labels = {} if self.columns is None else self.columns.labels
        codes = max((len(each) or _ROOM_FOR_CODES for each in labels.values()), default=1)
        self.gate = PaddedGate(
            Condition([[]], self.columns), (self.searcher.max_terms or _ROOM_FOR_TERMS, self.searcher.k, codes)
        )
        self.memory = RecentRows(memory, width and in_features + 2 + width)
        self.running = RunningFits(in_features, momentum)
        self.register_buffer("steps", torch.tensor(0))
        if condition is not None:
            self.condition = condition

    @property
    def condition(self) -> Condition:
        """The rule in use. Assigning another refits the equation on the remembered rows that it covers."""
        return self.gate.condition

    @condition.setter
    def condition(self, condition: Condition) -> None:
        if not isinstance(condition, Condition) or not condition.terms:
            raise ValueError(f"condition must be a Condition that can hold, got {condition}")
        if any(condition.terms) and (condition.columns is None) != (self.columns is None):
            raise ValueError(f"condition must be on {'real columns' if self.columns else 'Boolean x'}, got {condition}")
        with torch.inference_mode(False), torch.no_grad():
            condition, recent = Condition(condition.terms, self.columns), self._recent()
            try:
                covered = condition(self._as_searched(recent.x)) if recent.x.shape[1] else None
            except ValueError as error:
                raise ValueError(f"condition {condition} does not suit this layer: {error}") from None
            self.gate.condition = condition
            if covered is not None:
                self.running.restart_covered(recent.values, covered * recent.weight)
                self.running.solve(self.equation)

    @property
    def equation(self) -> LeastSquares:
        return cast(LeastSquares, self.searcher.equation)

    @property
    def weights(self) -> Tensor:
        """(in_features,) float64. The prediction is `features @ weights + intercept`."""
        return self.running.weights[0, :-1].clone()

    @property
    def intercept(self) -> Tensor:
        return self.running.weights[0, -1].clone()

    def forward(
        self, x: Tensor, features: Tensor, z: Tensor | None = None, sample_weight: Tensor | None = None
    ) -> LayerOutput:
        """`x` (..., n), `features` (..., in_features), and `z` and `sample_weight` (...). Only training needs `z`."""
        self._check(x, features, z, sample_weight)
        if self.training:
            if z is None:
                raise ValueError("z is needed in training mode: pass it, or call .eval() to predict without labels")
            return self._learn(x, features, z, sample_weight)
        prediction, covered, loss = features.double() @ self.weights + self.intercept, self.gate.covers(x), None
        if z is not None:
            mass = covered.double() if sample_weight is None else covered * sample_weight.double()
            total = mass.sum()
            loss = ((prediction - z).where(covered, 0).square() * mass).sum() / total.where(total > 0, 1)
            loss = loss.to(_loss_dtype(features))
        return LayerOutput(prediction.to(features.dtype), covered, loss)

    def search(self) -> bool:
        """Search the remembered rows now, from the condition in use. Returns whether that changed."""
        ranks = Ranks(self._group(), self.steps.device)
        with torch.inference_mode(False), torch.no_grad(), torch.autocast(self.steps.device.type, enabled=False):
            # One rank decides, since a near tie may fall differently on other hardware.
            found = ranks.gather(lambda: None if ranks.rank else self._better_condition())[0]
        if found is not None:
            self.condition = found
        return found is not None

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, mu={self.mu}"

    @torch.compiler.disable(reason="ConditionalLinear updates its state and searches eagerly in training mode")
    def _learn(self, x: Tensor, features: Tensor, z: Tensor, weight: Tensor | None) -> LayerOutput:
        if transformed(features, z):
            raise NotImplementedError(
                "torch.func can't pass through training mode, which updates the layer: call .eval(), or use backward()"
            )
        wide, flat_z = features.double().reshape(-1, self.in_features), z.flatten()
        own = Batch.of(x.reshape(-1, x.shape[-1]), wide, flat_z, None if weight is None else weight.flatten())
        group = self._group()
        batch = own if group is None else own.joined(group)
        steps, seen, sound = torch.stack([self.steps, self.memory.seen, batch.looks_sound()]).tolist()
        learns = len(batch.cells) > 0 and (sound or batch.has_finite_features())
        if learns and self.search_every and steps >= self.warmup and (steps - self.warmup) % self.search_every == 0:
            self.search()
        covered = self.gate.covers(own.x)
        mass = torch.stack([covered * own.weight, own.weight])
        if learns:
            if not seen:
                self.running.origin.copy_(batch.values.sort(0).values[len(batch.cells) // 2])
            pooled = mass if batch is own else torch.stack([self.gate.covers(batch.x) * batch.weight, batch.weight])
            self.running.add(batch.values, pooled)
            self.memory.add(batch.cells)
            self.steps.add_(1)
            if steps < _SOLVE_EVERY or steps % _SOLVE_EVERY == 0:
                with torch.no_grad():
                    self.running.solve(self.equation)
        elif len(batch.cells):
            warnings.warn("some features are not finite, so the layer learned nothing from this batch", FitWarning, 2)

        weights = self.running.weights.clone()
        predictions = torch.addmm(weights[:, -1:], weights[:, :-1], wide.mT)
        loss = balanced_error(predictions - flat_z, mass, self.running.errors.clone(), self.outside)
        if self.spread and learns and steps % _SOLVE_EVERY == 0 and len(wide) > 1:
            # This adds a gradient and no value, so that the loss stays an error that can be read and compared.
            collapsed = collapse(wide)
            loss = loss + _SOLVE_EVERY * self.spread * loss.detach() * (collapsed - collapsed.detach())
        prediction = predictions[0].to(features.dtype).view(z.shape)
        return LayerOutput(prediction, covered.view(z.shape), loss.to(_loss_dtype(features)))

    def _better_condition(self) -> Condition | None:
        recent, held = self._recent(), self.condition
        if not recent.weight.any():
            return None
        x, y, z = self._as_searched(recent.x), pad(recent.values[:, 1:], (0, 1), value=1.0), recent.values[:, 0]
        weight, first = recent.weight / recent.weight[recent.weight > 0].mean(), not any(held.terms)
        # A condition that the user gave may be longer than any that the search can hold.
        fits = max(map(len, held.terms)) <= self.searcher.k and len(held.terms) <= (self.searcher.max_terms or math.inf)
        found = self.searcher(x, y, z, weight, start=held if fits and not first else None).best.condition
        found = drawn_back(found, x, weight, self.mu)
        if found == held:
            return None
        contest = Contest(y, z, weight, self.equation, self.mu, self.min_gain, self.columns is not None)
        return found if first or contest.gives_way(held(x), found(x)) else None

    def _recent(self) -> Batch:
        return Batch(self.memory.rows(), self.in_features)

    def _as_searched(self, x: Tensor) -> Tensor:
        return x.bool() if self.columns is None else x

    def _group(self) -> "dist.ProcessGroup | None":
        if isinstance(self.process_group, bool | None):
            shared = self.process_group is not False and dist.is_available() and dist.is_initialized()
            return dist.group.WORLD if shared else None
        return self.process_group

    def _check(self, x: Tensor, features: Tensor, z: Tensor | None, weight: Tensor | None) -> None:
        require_tensor("x", x)
        require_tensor("features", features)
        if features.ndim < 2 or features.shape[-1] != self.in_features or not features.is_floating_point():
            found = f"{features.dtype} {tuple(features.shape)}"
            raise ValueError(f"features must be floats of shape (..., N, {self.in_features}), got {found}")
        if self.columns is None and x.dtype != torch.bool:
            raise ValueError(f"x must be Boolean, got dtype {x.dtype}: for real columns, give the layer a clr.Columns")
        rows, stored = tuple(features.shape[:-1]), self.memory.cells.shape[1]
        width = (stored - self.in_features - 2,) if stored else x.shape[-1:]
        for name, values, shape in (("x", x, (*rows, *width)), ("z", z, rows), ("sample_weight", weight, rows)):
            if values is not None:
                require_tensor(name, values)
                if values.shape != shape:
                    raise ValueError(f"{name} must have shape {shape}, got {tuple(values.shape)}")
                if values.device != self.steps.device:
                    raise ValueError(f"{name} must be on the layer's device, {self.steps.device}, got {values.device}")


def _loss_dtype(features: Tensor) -> torch.dtype:
    return torch.promote_types(features.dtype, torch.float32)

"""The layer `ConditionalLinear`: its settings, and what a call does in training mode and in eval mode."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Real
from typing import TYPE_CHECKING, Any, Literal, cast

import torch
from torch import Tensor
from torch import distributed as dist

from torch_clr.equations.quadratic import LeastSquares
from torch_clr.families import Family, Normal, family_of
from torch_clr.layer.fitter import Batch, Fitter, cells_of_all_ranks
from torch_clr.layer.revision import Revision, make_searcher
from torch_clr.layer.state import HeldRule, RecentRows, RunningFits, UsualRange
from torch_clr.layer.training_step import SOLVE_EVERY, RecentSteps, Step, soft_membership, step_loss
from torch_clr.rows.source import Ranks
from torch_clr.rules.columns import Columns
from torch_clr.rules.condition import Condition, as_condition
from torch_clr.rules.literals import PackedTerms
from torch_clr.rules.named import Disjunction
from torch_clr.rules.prediction import MISSING_EXPOSURE
from torch_clr.rules.rule_model import RuleModel
from torch_clr.stored.pickles import public
from torch_clr.support.checks import require, require_count, require_positive, require_share, require_tensor
from torch_clr.support.loading import ResizableModule
from torch_clr.support.notices import FitWarning
from torch_clr.support.tensors import map_tensors
from torch_clr.support.transforming import no_autocast, transformed

_ROOM_FOR_TERMS = 8
_ROOM_FOR_CODES = 32  # in a set, for a column whose categories are not listed


@public("torch_clr")
@dataclass(frozen=True, eq=False)
class LayerOutput:
    """The predictions, the covered rows and the loss that a call of `ConditionalLinear` returns.

    Attributes
    ----------
    prediction : (...), or (..., out_features)
        On every row, in the target's units and the dtype of the features. It is meant for the covered rows. For
        classes it holds their probabilities.
    covered : (...) bool
    loss : () or None
        None without `z`. In training mode, the loss to descend. In eval mode, the mean cost of the covered rows: their
        squared error, or their deviance in another family. It is NaN if no row is covered.
    """

    prediction: Tensor
    covered: Tensor
    loss: Tensor | None

    def to(self, device: torch.device | str, non_blocking: bool = False) -> "LayerOutput":
        """Return this output on another device. Training frameworks call this to collect predictions."""
        return map_tensors(lambda values: values.to(device, non_blocking=non_blocking), self)


torch.export.register_dataclass(LayerOutput, serialized_type_name="torch_clr.LayerOutput")


@public("torch_clr")
class ConditionalLinear(ResizableModule):
    """A last layer that keeps a condition on `x`, and a linear equation in the features for the rows that it covers.

    Like `BatchNorm`, it learns from the batches that it sees in training mode, and is fixed in eval mode. It has no
    parameters: the equation is solved from running loss matrices, and the condition is searched for among recent rows.

    Parameters
    ----------
    columns : Columns, int or None
        The real columns of `x`. For Boolean `x`, its number of attributes, or None to leave that to the first batch.
    in_features : int
        The number of features. The layer adds an intercept.
    mu : float
        The share of the rows to cover.
    out_features : int, optional
        The number of outputs, which share the condition, or of classes. Without it `z` has one number for each row.
    family : str or Family
        The kind of target: see `clr.families`.
    width : float, optional
        Makes the thresholds soft in the training loss, over this many standard deviations of their columns, so that
        gradients reach `x`. The attribute may be lowered as training goes on.
    equation : LeastSquares, Ridge or Sparse, optional
        By default `Ridge()`.
    condition : Condition, Disjunction or str, optional
        The condition to begin with. By default every row is covered until the first search.
    warmup, search_every : int
        The training calls before the first search, and between searches: by default 400 on real columns, whose
        search costs more, and 100 for Boolean `x` or with a `width`. With `search_every=None`, only `search()`
        searches.
    min_gain : float
        A new condition must lower the error by this share, and by more than chance would, unless the old one has lost
        its coverage.
    memory : int
        The number of recent rows that are kept for the search.
    store_rows : bool
        Whether the `state_dict` and a pickle hold those training rows, so that a resumed run always continues bit for
        bit. A layer that resumes without the rows puts off its searches until new rows have replaced them.
    momentum : float
        The share of the running loss matrices that a batch replaces. A small batch replaces less.
    outside : float
        The weight in the loss of a second fit, on all rows. It trains the features of the uncovered rows too, so that a
        search can judge those rows.
    spread : float
        The strength of the penalty on directions in which the features have a variance under 0.01.
    process_group : ProcessGroup or False, optional
        The ranks that pool their batches and keep one state: by default all, once `torch.distributed` is initialised.
        Each must then call the layer at every training step. False keeps this process to itself.
    **settings
        For the search, a `ConditionalLinearRegression`: `k`, `seed`, `search` and others.

    Raises
    ------
    ValueError
        For a setting that is out of range, or that does not suit the others.

    Notes
    -----
    The training loss is the geometric mean of the two fits' errors, and a training prediction may have seen its own
    label. A row ten times beyond the recent range of a feature or of the target stays out of the fits. A batch whose
    features are not finite warns and changes nothing. With a `width`, begin with a `condition` such as "score > 0",
    since a search passes over a score that has learned nothing yet.

    A checkpoint holds the condition, the equation, sums over the rows, and each column's median in the first batch. If
    that batch has one row, the medians are that row's target and features. A layer loads checkpoints with or without
    stored rows, and `copy.deepcopy` keeps the rows.

    With the rest of PyTorch:

    - An average of weights has the newest condition and no remembered rows. With `use_buffers=True` it also averages
      the equation, through up to 480 changes of condition. Otherwise refit the equation, by passing labelled batches in
      training mode under `no_grad`.
    - Averaging needs buffers that keep their shapes. They grow if a Boolean condition passes 8 terms, a set of unlisted
      categories passes 32, or your own condition passes `k` or `max_terms`. So raise those two settings, and list the
      categories.
    - Under gradient accumulation, `warmup` and `search_every` still count calls.
    - Activation checkpointing changes neither the state nor the gradients, if `backward` comes within 64 calls.
    - From the meta device, call `to_empty`, and then `reset_parameters` or `load_state_dict`.
    - Under autocast and `.half()`, the state and the arithmetic stay in float64, which the device must support.
    - `torch.compile`, `torch.export` and `torch.func` take eval mode whole. Training mode runs eagerly between compiled
      graphs, and refuses the other two.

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

    def __init__(
        self,
        columns: Columns | int | None,
        in_features: int,
        mu: float,
        *,
        out_features: int | None = None,
        family: str | Family = "normal",
        width: float | None = None,
        equation: LeastSquares | None = None,
        condition: Condition | Disjunction | str | None = None,
        warmup: int = 100,
        search_every: int | Literal["auto"] | None = "auto",
        min_gain: float = 0.05,
        memory: int = 2048,
        store_rows: bool = False,
        momentum: float = 0.2,
        outside: float = 0.5,
        spread: float = 0.1,
        process_group: "dist.ProcessGroup | bool | None" = None,
        **settings: Any,
    ) -> None:
        super().__init__()
        self.columns, self.family = columns if isinstance(columns, Columns) else None, family_of(family)
        attributes = len(columns) if isinstance(columns, Columns) else columns
        if search_every == "auto":
            search_every = 100 if self.columns is None or width is not None else 400
        optional = {"columns, if it is no Columns,": attributes, "search_every": search_every}
        for name, count in {**optional, "out_features": out_features}.items():
            require_count(name, 1 if count is None else count)
        for name, count in {"in_features": in_features, "warmup": warmup, "memory": memory}.items():
            require_count(name, count)
        if self.family.has_classes:
            require_count("out_features, the number of classes,", out_features, least=2)
        for name, share in {"mu": mu, "min_gain": min_gain, "outside": outside, "spread": spread}.items():
            if not isinstance(share, Real) or not 0 <= share <= 1:
                raise ValueError(f"{name} must be a number from 0 to 1, got {share!r}")
        require_share("momentum", momentum)
        self.searcher = make_searcher(mu, self.columns, self.family, equation, settings)
        self.in_features, self.out_features, self.mu, self.width = in_features, out_features, mu, width
        self.warmup, self.search_every, self.min_gain = warmup, search_every, min_gain
        self.outside, self.spread, self.process_group = outside, spread, process_group
        # The numbers of columns of a prediction, of the target, and of a `Batch` before those of `x`.
        self._outputs = out_features or 1
        self._targets = 1 if self.family.has_classes else self._outputs
        self._leading = self._targets + in_features + 1 + self.family.takes_exposure
        labels = {} if self.columns is None else self.columns.labels
        codes = max((len(each) or _ROOM_FOR_CODES for each in labels.values()), default=1)
        search = self.searcher.search
        self.rule = HeldRule((search.max_terms or _ROOM_FOR_TERMS, search.k, codes), (in_features + 1, self._outputs))
        self.memory = RecentRows(memory)
        self.running = RunningFits(in_features, self._outputs, momentum, self.family.is_quadratic)
        self.usual, self._recent_steps = UsualRange(self._targets + in_features), RecentSteps()
        self.store_rows = store_rows
        self.memory.make_room(0 if attributes is None else self._leading + attributes)
        self._first_condition = self._suited(Condition([[]]) if condition is None else condition)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Forget all training, and go back to the first condition. Call this after `to_empty`."""
        self.rule.widen(discard=True)
        for values in (*self._training_state(), self.rule.needs_exposure):
            values.zero_()
        terms = PackedTerms.of(self._first_condition.terms, self.steps.device)
        self.rule.replace(terms, self.running.weights[0], is_first=True)

    @property
    def condition(self) -> Condition:
        """The condition in use. Assigning another refits the equation on the remembered rows that it covers.

        A condition on named columns is matched to the layer's by name. One that does not suit raises a `ValueError`.
        While a resumed layer is still replacing its rows, the equation is kept, with a `FitWarning`.
        """
        return Condition(self.rule.literals(), self.columns)

    @condition.setter
    def condition(self, condition: Condition | Disjunction | str) -> None:
        with self._in_full_precision():
            terms = PackedTerms.of(self._suited(condition).terms, self.steps.device)
            coefficients, rows = self.rule.read()[1], self.memory.rows()
            if self.memory.is_refilling:
                _warn_of_lost_rows("the equation was not refitted for the new condition")
            elif len(rows):
                recent = self._batch(rows)
                self.running.restart_covered(self._fitter, recent, terms(recent.x).any(0) * recent.weight)
                self.running.solve(self._fitter)
                coefficients = self.running.weights[0]
            self.rule.replace(terms, coefficients)

    @property
    def width(self) -> float | None:
        """How soft the thresholds are in the training loss, in standard deviations of their columns."""
        return self._width

    @width.setter
    def width(self, width: float | None) -> None:
        if width is not None:
            require_positive("width", width)
            if self.columns is None:
                raise ValueError("width softens thresholds, which Boolean x lacks: give the layer a clr.Columns")
        self._width = width

    @property
    def store_rows(self) -> bool:
        """Whether the `state_dict` and a pickle hold the remembered training rows."""
        return self.memory.store_rows

    @store_rows.setter
    def store_rows(self, store_rows: bool) -> None:
        if not isinstance(store_rows, bool):
            raise ValueError(f"store_rows must be True or False, got {store_rows!r}")
        self.memory.store_rows = store_rows

    @property
    def needs_exposure(self) -> bool:
        """Whether the layer has learned from rows with an exposure, after which every call needs one."""
        return bool(self.rule.needs_exposure > 0)

    @property
    def equation(self) -> LeastSquares:
        """The fitter that solves the coefficients from a loss matrix."""
        return cast(LeastSquares, self.searcher.equation)

    @property
    def weights(self) -> Tensor:
        """The features' coefficients in float64: (in_features,), or (in_features, out_features).

        On the scale of the family's link, the prediction is `features @ weights + intercept`.
        """
        return self._shaped(self.rule.read()[1])[:-1]

    @property
    def intercept(self) -> Tensor:
        """The equation's intercept in float64: (), or (out_features,)."""
        return self._shaped(self.rule.read()[1])[-1]

    @property
    def steps(self) -> Tensor:
        """The number of batches that the layer has learned from."""
        return self.memory.steps

    def forward(
        self,
        x: Tensor,
        features: Tensor,
        z: Tensor | None = None,
        sample_weight: Tensor | None = None,
        *,
        exposure: Tensor | None = None,
    ) -> LayerOutput:
        """Predict the rows and, in training mode, learn from them first. Leading dimensions are more rows.

        Parameters
        ----------
        x : (..., N, n)
        features : (..., N, in_features)
        z : (..., N), or (..., N, out_features) for several outputs; optional
            Classes are labelled from 0. Training mode needs `z`, except under `torch.no_grad()`, as in `update_bn`.
            Without it the layer learns nothing.
        sample_weight, exposure : (..., N), optional
            Once the layer has learned with an exposure, every call needs one.

        Returns
        -------
        LayerOutput

        Raises
        ------
        ValueError
            For a wrong shape or device, a target that the family can't have, a bad weight, or a bad or missing
            exposure.
        NotImplementedError
            Under `torch.func`, in training mode.
        """
        self._check(x, features, z, sample_weight, exposure)
        if exposure is None and self.family.takes_exposure:
            self._check_needs_no_exposure()
        offset = self.family.offset(None if exposure is None else exposure.double())
        offset = None if offset is None else offset[..., None]
        if self.training and z is not None:
            return self._train(x, features, z, sample_weight, offset)
        if self.training and torch.is_grad_enabled():
            raise ValueError("z is needed in training mode: pass it, or call .eval() to predict without labels")
        terms, coefficients = self.rule.read()
        linear, covered, loss = self._fitter.linear(coefficients, features.double(), offset), terms(x).any(-2), None
        if z is not None:
            if not torch.compiler.is_compiling():
                require(self.family.accepts(z) | z.isnan(), "z", z, self.family.requirement)
            mass = covered.double() if sample_weight is None else covered * sample_weight.double()
            # The other rows may have no target, and must not put NaN in a gradient.
            counted = mass[..., None] > 0
            costs = self._fitter.costs(
                linear.where(counted, 0), z.double().reshape(*mass.shape, self._targets).where(counted, 1)
            )
            loss = ((costs * mass).sum() / mass.sum()).to(_loss_dtype(features))
        return LayerOutput(self._shaped(self.family.inverse(linear)).to(features.dtype), covered, loss)

    if TYPE_CHECKING:
        __call__ = forward

    def search(self) -> bool:
        """Search the remembered rows now. If a clearly better condition is found, adopt it and refit the equation.

        Returns
        -------
        bool
            Whether the condition changed. While a resumed layer is still replacing its rows, there is no search, and
            a `FitWarning` says so.
        """
        if is_refilling := bool(self.memory.is_refilling):
            _warn_of_lost_rows("there was no search")
        ranks, rows = Ranks(self._group(), self.steps.device), self.memory.rows()

        def revised() -> Condition | None:
            revision = Revision(self.searcher, self._fitter, self._batch(rows), self.running.weights[1], self.mu)
            return revision.better_than(self.condition, self.min_gain)

        with self._in_full_precision():
            # One rank decides, since a near tie may fall differently on other hardware.
            found = ranks.gather(lambda: None if ranks.rank or is_refilling or not len(rows) else revised())[0]
        if found is not None:
            self.condition = found
        return found is not None

    def to_rule_model(self) -> RuleModel:
        """Copy the condition and the equation into a model whose `y` is the features, and then a column of ones.

        Returns
        -------
        RuleModel
            Its equation for the other rows is the same, so it predicts as the layer does in eval mode.
        """
        coefficients = torch.stack(2 * [self._shaped(self.rule.read()[1])])
        return RuleModel(
            [self.condition], coefficients, self.family, columns=self.columns, needs_exposure=self.needs_exposure
        )

    def extra_repr(self) -> str:
        optional = {"out_features": self.out_features, "width": self.width}
        settings = [f"in_features={self.in_features}", f"mu={self.mu}"]
        settings += [f"{name}={value}" for name, value in optional.items() if value is not None]
        settings += ["store_rows=True"] * self.store_rows
        settings += [f"family={self.family.name!r}"] * (self.family != Normal())
        return ", ".join(settings) + ("" if self.steps.is_meta else f", condition: {self.condition}")

    @torch.compiler.disable(reason="ConditionalLinear updates its state and searches eagerly in training mode")
    def _train(
        self, x: Tensor, features: Tensor, z: Tensor, weight: Tensor | None, offset: Tensor | None
    ) -> LayerOutput:
        """Learn from a batch, unless a backward pass is repeating the call, and return its predictions and loss."""
        if transformed(x, features, z):
            raise NotImplementedError(
                "torch.func can't pass through training mode, which updates the layer: call .eval(), or use backward()"
            )
        fitter, shape, wide, x = self._fitter, x.shape[:-1], features.double().flatten(0, -2), x.flatten(0, -2)
        z, offset = z.double().reshape(-1, self._targets), None if offset is None else offset.reshape(-1, 1)
        parts = [z, wide, wide.new_ones(len(z), 1) if weight is None else weight.reshape(-1, 1)]
        parts += [wide.new_zeros(len(z), 1) if offset is None else offset] if self.family.takes_exposure else []
        own = self._batch(torch.cat([*parts, x], 1).detach())
        fingerprint, covered = own.cells.abs().nansum(0), None
        if (step := self._recent_steps.repeated(fingerprint)) is None:
            with torch.no_grad():
                step, covered = self._learn(own, fingerprint, offset is not None)
        covered = step.terms(own.x).any(0) if covered is None else covered

        linear = fitter.linear(step.coefficients, wide, offset)
        mass = torch.stack([soft_membership(step, x, covered) * own.weight, own.weight])
        loss = step_loss(step, fitter.costs(linear, z), mass, wide, self.mu, self.outside, self.spread)
        prediction = self._shaped(self.family.inverse(linear[0]).unflatten(0, shape)).to(features.dtype)
        return LayerOutput(prediction, covered.view(shape), loss.to(_loss_dtype(features)))

    def _learn(self, own: Batch, fingerprint: Tensor, has_exposure: bool) -> tuple[Step, Tensor | None]:
        """Update the layer's state from this rank's batch `own` and those of other ranks, after a search if one is due.

        `fingerprint` identifies the batch, so that a backward pass can repeat the call. A batch with features that are
        not finite teaches nothing, and gives a warning. Returns the `Step` that the output depends on, and the (N,)
        mask of the covered rows of `own`, or None if that mask was not computed.
        """
        fitter, batch, covered = self._fitter, self._pooled(own), None
        flags = [batch.looks_sound(self.family), self.memory.is_refilling, self.memory.overdue]
        steps, sound, is_refilling, is_overdue = torch.stack([self.steps, *flags]).tolist()
        learns = len(batch.cells) > 0 and (sound or batch.has_finite_features(self.family))
        if self.family.has_classes:
            labels = batch.z[:, 0]
            require(labels < self._outputs, "z", labels, f"a class label from 0 to {self._outputs - 1}")
        is_due = self.search_every and steps >= self.warmup and (steps - self.warmup) % self.search_every == 0
        if learns and (is_due or is_overdue):
            self.memory.overdue.fill_(is_refilling)
            if not is_refilling:
                self.search()
        terms = self.rule.read()[0]
        if learns:
            holds = terms(batch.x).any(0)
            covered, batch = holds if batch is own else None, self._batch(batch.cells.clone())
            if not steps:
                self.usual.start(batch.values)
            batch.weight.mul_(self.usual.admits(batch))
            mass = torch.stack([holds * batch.weight, batch.weight])
            if not steps:
                self.running.start(fitter, batch, mass)
            self.running.add(fitter, batch, mass)
            self.memory.add(batch.cells)
            if has_exposure:
                self.rule.needs_exposure.fill_(1)
            if steps < SOLVE_EVERY or steps % SOLVE_EVERY == 0:
                self.running.solve(fitter)
                self.rule.set_coefficients(self.running.weights[0])
        elif len(batch.cells):
            warnings.warn("some features are not finite, so the layer learned nothing from this batch", FitWarning, 2)
        penalises = bool(self.spread and learns and steps % SOLVE_EVERY == 0 and len(own.cells) > 1)
        fits = self.running
        step = Step(fingerprint, terms, fits.weights.clone(), fits.errors.clone(), self.width, penalises)
        self._recent_steps.add(step)
        return step, covered

    def _pooled(self, own: Batch) -> Batch:
        """Return this rank's batch `own` joined with those of the other ranks, if there are any.

        If the ranks' counts of steps differ, as when only rank 0 loaded a checkpoint, all take rank 0's training state.
        """
        if (group := self._group()) is None:
            return own
        cells, in_step = cells_of_all_ranks(own.cells, self.steps, group)
        if not in_step:
            self.memory.make_room(own.cells.shape[1])
            for values in self._training_state():
                dist.broadcast(values, dist.get_global_rank(group, 0), group)
        return self._batch(cells)

    def _training_state(self) -> list[Tensor]:
        return [values for part in (self.memory, self.running, self.usual) for values in part.tensors().values()]

    @property
    def _fitter(self) -> Fitter:
        return Fitter(self.equation, self.family)

    def _batch(self, cells: Tensor) -> Batch:
        return Batch(cells, self._targets, self.in_features, self.family.takes_exposure)

    @contextmanager
    def _in_full_precision(self) -> Iterator[None]:
        """Leave the caller's autocast and inference mode, and record no gradients."""
        with torch.inference_mode(False), torch.no_grad(), no_autocast():
            yield

    def _shaped(self, values: Tensor) -> Tensor:
        """Return `values` without their last dimension, that of the outputs, unless the layer has `out_features`."""
        return values[..., 0] if self.out_features is None else values

    def _suited(self, given: Condition | Disjunction | str) -> Condition:
        """Return `given` as a `Condition` on the layer's columns, or raise a ValueError if it does not suit them."""
        if isinstance(given, Condition) and any(given.terms) and (given.columns is None) != (self.columns is None):
            raise ValueError(f"condition must be on {'real columns' if self.columns else 'Boolean x'}, got {given}")
        try:
            condition = as_condition(given, self.columns)
            if self.columns is None and any(condition.terms) and (width := self.memory.cells.shape[1]):
                condition(torch.zeros(0, width - self._leading, dtype=torch.bool, device="cpu"))
        except ValueError as error:
            raise ValueError(f"condition {given} does not suit this layer: {error}") from None
        if not condition.terms or (self.columns is None and any(condition.terms) and condition.columns is not None):
            raise ValueError(f"condition must be one that can hold on this layer's x, got {given}")
        return Condition(condition.terms, self.columns)

    def _group(self) -> "dist.ProcessGroup | None":
        """Return the process group whose ranks pool their batches, or None if this process works alone."""
        if isinstance(self.process_group, bool | None):
            shared = self.process_group is not False and dist.is_available() and dist.is_initialized()
            return dist.group.WORLD if shared else None
        return self.process_group

    def _check(
        self, x: Tensor, features: Tensor, z: Tensor | None, weight: Tensor | None, exposure: Tensor | None
    ) -> None:
        require_tensor("x", x)
        require_tensor("features", features)
        if features.ndim < 2 or features.shape[-1] != self.in_features or not features.is_floating_point():
            found = f"{features.dtype} {tuple(features.shape)}"
            raise ValueError(f"features must be floats of shape (..., N, {self.in_features}), got {found}")
        if self.columns is None and x.dtype != torch.bool:
            raise ValueError(f"x must be Boolean, got dtype {x.dtype}: for real columns, give the layer a clr.Columns")
        rows, stored, device = tuple(features.shape[:-1]), self.memory.cells.shape[1], self.rule.marks.device
        attributes = (stored - self._leading,) if stored else x.shape[-1:]
        outputs = () if self.out_features is None or self.family.has_classes else (self.out_features,)
        given = {"x": (x, attributes), "z": (z, outputs), "sample_weight": (weight, ()), "exposure": (exposure, ())}
        for name, (values, trailing) in given.items():
            if values is not None:
                require_tensor(name, values)
                if values.shape != (*rows, *trailing):
                    raise ValueError(f"{name} must have shape {(*rows, *trailing)}, got {tuple(values.shape)}")
                if values.device != device:
                    raise ValueError(f"{name} must be on the layer's device, {device}, got {values.device}")

    def _check_needs_no_exposure(self) -> None:
        if torch.compiler.is_compiling():
            # A graph can't branch on a buffer, so it raises a `RuntimeError` when it is run.
            torch._assert_async(self.rule.needs_exposure == 0, MISSING_EXPOSURE)
        elif not transformed(self.rule.needs_exposure) and self.needs_exposure:
            raise ValueError(MISSING_EXPOSURE)

    def _stored_arguments(self) -> dict[str, Any]:
        first = self._first_condition if any(self._first_condition.terms) else None
        sizes = {"memory": len(self.memory.cells), "momentum": self.running.momentum}
        return {"condition": first, "search": self.searcher.search, "seed": self.searcher.seed, **sizes}


def _warn_of_lost_rows(consequence: str) -> None:
    advice = "Train on more batches first, or save the layer with store_rows=True"
    warnings.warn(f"the layer was loaded without its remembered rows, so {consequence}. {advice}", FitWarning, 3)


def _loss_dtype(features: Tensor) -> torch.dtype:
    return torch.promote_types(features.dtype, torch.float32)

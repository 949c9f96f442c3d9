"""The objective "error": where an equation fits best."""

from dataclasses import replace

import torch
from torch import Tensor

from torch_clr.equations.protocol import Equation
from torch_clr.search.condition_batch import ConditionBatch
from torch_clr.search.design import Design
from torch_clr.search.local import HARD, SHORTFALL, CoverGoal
from torch_clr.search.objective import LocalOptima, Objective
from torch_clr.search.pairs import Pairs
from torch_clr.search.problems import TIE, Problems, distinct
from torch_clr.search.regimes import jump_evidence, misfits, sharpened, widened
from torch_clr.search.smoothing import smoothed_cover
from torch_clr.support.records import take

_LIKELY, _CERTAIN = 2.0, 8.0  # standard errors of a cliff, between which a regime earns its allowance
_GUIDE_LUCK = 1.5  # standard errors by which the best of all pairs must beat the smoothed condition
_SHARPENING_GAIN = 0.02  # a charge, which a threshold must earn to move off the grid


class LeastError(Objective):
    """The rows on which an equation's mean cost is least."""

    def rate(self, pairs: Pairs) -> Tensor:
        """The log of its error on new rows, and more the fewer rows vouch for it."""
        rows, unknowns = pairs.mass.clamp(min=1e-3), pairs.unknowns
        return (pairs.error * (rows + unknowns) / (rows - unknowns).clamp(min=1e-3)).log() + 2 * rows.rsqrt()

    def rate_as_condition(self, pairs: Pairs) -> Tensor:
        return pairs.error.log()

    def errors(self, problems: Problems, covered: Tensor, equation: Equation) -> Tensor:
        """No row counts for more than so many others, so that no condition is bent around one mistyped cell."""
        errors = problems.errors(equation, covered)
        return errors.minimum(self.policy.worst_error * problems.usual(errors, covered))

    def task(self, problems: Problems, errors: Tensor, afresh: bool) -> CoverGoal:
        return CoverGoal(errors, self.phases(self.policy.raw_charge, afresh))

    def best_conditions(
        self, problems: Problems, design: Design, guides: ConditionBatch, raw: LocalOptima, slack: Tensor
    ) -> ConditionBatch:
        """The winner and a runner-up, of the smoothed condition, the first guide and the whole regime."""
        policy, smooth = self.policy, raw.conditions[:1]
        if policy.smoothing:
            both = ConditionBatch.joined(guides, smooth)
            errors = self.errors(problems, both.rows(problems.ranked), self.equation)
            smooth = smoothed_cover(problems, design, both, errors, self.equation.degree, policy)
        regime, evidence = self._regime(replace(problems, mu=problems.mu - slack), raw)
        contenders = ConditionBatch.joined(smooth, guides[:1], regime)
        covered = contenders.rows(problems.ranked)
        errors = self.errors(problems, covered, self.equation)
        mean, usual = problems.mean(errors, covered).log(), problems.usual(errors, covered)[..., 0].log()
        reaches = problems.mass(covered[:, 1:2])[:, 0] >= problems.needed * (1 - SHORTFALL)
        keeps_guide = reaches & (mean[:, 1] < mean[:, 0] - _GUIDE_LUCK * problems.unit)
        allowance = TIE + self._allowance(problems, covered[:, 2:], evidence)
        is_as_good = usual[:, 2] < usual[:, 1].where(keeps_guide, usual[:, 0]) + allowance
        takes_regime = (evidence > policy.cliff_doubt) & is_as_good & policy.regimes
        favourite, last = keeps_guide.long(), contenders.active.shape[1] - 1
        order = [favourite.masked_fill(takes_regime, last), favourite.where(takes_regime, last * ~keeps_guide)]
        return take(contenders, torch.stack(order, 1))

    def _allowance(self, problems: Problems, regime: Tensor, evidence: Tensor) -> Tensor:
        """(B,): by how much the log of a regime's error may exceed the favourite's.

        The more rows the regime has to spare, the more luck the favourite had in choosing among them. One with none to
        spare and a doubtful cliff is itself a lucky choice, since it was fitted to the rows' own errors.
        """
        sure = ((evidence - _LIKELY) / (_CERTAIN - _LIKELY)).clamp(0, 1)
        spare = (1 - problems.needed / problems.mass(regime)[:, 0]).clamp(min=0)
        return problems.unit * (self.policy.luck * sure * spare.sqrt() - (1 - sure) * (1 - spare))

    def _regime(self, problems: Problems, raw: LocalOptima) -> tuple[ConditionBatch, Tensor]:
        """The best of the raw conditions once they are widened, and the (B,) evidence that it ends at a cliff."""
        policy = self.policy
        unlike, going = distinct(raw.covered, problems.weight, raw.valid, policy.overlap, policy.survivors)
        regime, errors = widened(
            problems, self.equation.rough(), *take((raw.conditions, raw.errors), unlike), going, policy
        )
        evidence = jump_evidence(problems, regime, errors, policy)
        costs = misfits(problems, errors, regime.rows(problems.ranked), policy)
        task = CoverGoal(costs, [(policy.raw_charge, HARD)], total=True, least_gain=_SHARPENING_GAIN)
        return sharpened(problems, task, regime, evidence > policy.cliff_doubt, policy), evidence[:, 0]

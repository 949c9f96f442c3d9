"""Equations as text: each one whole, or as what it adds to an equation that several rules share."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from torch_clr.rules.named import name_text, value_text
from torch_clr.tabular.coding.predictors import Predictor
from torch_clr.tabular.model.fitted import Model
from torch_clr.tabular.model.rules import Rule
from torch_clr.tabular.present.document import PrintedEquation, TextTable
from torch_clr.tabular.present.wording import outcome_text

# Rounding one printed number moves no training row's prediction by more than this share of the target's spread, nor,
# since an outlier inflates that spread, by more than the second share of the rule's own error.
_OF_SPREAD, _OF_ERROR = 1e-5, 1e-3
# More levels of one column than this are printed as a table.
_MOST_LEVEL_TERMS = 5
_LISTED = 12  # levels of such a table, in plain text

Term = tuple[Predictor, float]


def shared_rule(model: Model) -> Rule | None:
    """Return the equation that the segments share, as a rule for all rows, or None if they share no term.

    A model of several classes, or one that leaves rows uncovered, gives None too. Each coefficient is the value that
    most segments have, or 0 if no two agree. The intercept is the last segment's, unless several agree on another.
    """
    if not model.covers_all or model.scores:
        return None
    coef = tuple(_commonest(values, 0.0) for values in zip(*(rule.coef for rule in model.rules), strict=True))
    intercept = _commonest([rule.intercept for rule in model.rules], model.rules[-1].intercept)
    # The segment with the least error needs the most digits.
    closest = min(model.rules, key=lambda rule: _allowed(model, rule))
    shared = replace(closest, coef=coef, intercept=intercept)
    return shared if _terms(model, coef, _allowed(model, shared)) else None


def equation_text(model: Model, rule: Rule) -> str:
    """Return the whole equation of a rule, with a term for each level and for each trend beyond the training range."""
    if model.scores:
        return "\n".join(equation_text(score, rule.of_class(place)) for place, score in enumerate(model.scores))
    allowed = _allowed(model, rule)
    terms = _terms(model, rule.coef, allowed, with_trends=True)
    return " ".join([_left_side(model, rule, allowed), *(_piece(model, *term, allowed) for term in terms)])


class EquationPrinter:
    """The printer of a model's equations in order, which gives each table of effects one name and shows it once."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.shown: set[str] = set()
        self.blocks: dict[tuple[Term, ...], Predictor] = {}

    def printed(self, rule: Rule, base: Rule | None = None) -> PrintedEquation:
        """Return a rule's whole equation or, with a `base`, what the rule adds to that equation.

        The printer remembers each table of effects, and leaves it out of later equations.
        """
        model, allowed = self.model, _allowed(self.model, rule)
        lead, coef = [_left_side(model, rule, allowed)], rule.coef
        if base is not None:
            shift, coef = rule.intercept - base.intercept, np.subtract(rule.coef, base.coef).tolist()
            lead = [_rounded_text(shift, 1.0, allowed)] * (abs(shift) > allowed)
        terms = self._with_blocks(_terms(model, coef, allowed))
        tables = [self._table(each, allowed) for each, _ in terms if each.effects and each.label not in self.shown]
        self.shown.update(each.label for each, _ in terms if each.effects)
        pieces = lead + [_piece(model, *term, allowed) for term in terms]
        pieces[:1] = [piece.removeprefix("+ ") for piece in pieces[:1]]
        return PrintedEquation(pieces, tables)

    def _with_blocks(self, terms: list[Term]) -> list[Term]:
        """Return the terms with a table of effects in place of each column's levels, where those are many."""
        by_column = defaultdict(list)
        for term in terms:
            if term[0].level is not None:
                by_column[term[0].column].append(term)
        many = {name: tuple(levels) for name, levels in by_column.items() if len(levels) > _MOST_LEVEL_TERMS}
        others = [term for term in terms if term[0].level is None or term[0].column not in many]
        return others + [(self._block(name, levels), 1.0) for name, levels in many.items()]

    def _block(self, name: str, levels: tuple[Term, ...]) -> Predictor:
        """Return one predictor with a table of effects for these terms of levels. Equal terms get the same one."""
        if levels not in self.blocks:
            tables = (*self.model.predictors, *self.blocks.values())
            number = 1 + max((each.number for each in tables if each.effects and each.column == name), default=0)
            effects = tuple((each.level, coef) for each, coef in levels if each.level is not None)
            self.blocks[levels] = Predictor(name, transform="effects", effects=effects, number=number)
        return self.blocks[levels]

    def _table(self, predictor: Predictor, allowed: float) -> tuple[TextTable, str]:
        """Return the table of a predictor's levels, with the largest effects first, and a sentence on other cells."""
        by_size = sorted(predictor.effects, key=lambda entry: -abs(entry[1]))
        largest, others = (sorted(each, key=lambda entry: -entry[1]) for each in (by_size[:_LISTED], by_size[_LISTED:]))
        header = [name_text(predictor.column), _predictor_text(self.model, predictor)]
        rows = [[value_text(level), _rounded_text(effect, 1.0, allowed)] for level, effect in largest + others]
        # In a block of level predictors, a missing cell counts as the typical level.
        cells = "Any other level" if predictor in self.blocks.values() else "Any other level, or a missing cell,"
        return TextTable(header, rows, _LISTED, others="more levels with smaller effects"), f"{cells} has the effect 0."


def _commonest(values: Sequence[float], default: float) -> float:
    """Return the value that occurs most often. The default wins a tie, and if no value repeats."""
    counts = Counter(values)
    value, count = counts.most_common(1)[0]
    return value if count > max(counts[default], 1) else default


def is_shorter_as_change(model: Model, rule: Rule, base: Rule) -> bool:
    """Return whether what the rule adds to the equation of `base` has fewer terms than the rule's whole equation."""
    allowed = _allowed(model, rule)
    changes = _terms(model, np.subtract(rule.coef, base.coef).tolist(), allowed)
    return len(changes) < len(_terms(model, rule.coef, allowed))


def _allowed(model: Model, rule: Rule) -> float:
    """Return the largest change in this rule's linear predictor that the rounding of one printed number may cause."""
    effects = [abs(coef) * predictor.largest for predictor, coef in zip(model.predictors, rule.coef, strict=True)]
    rounding = 1e-13 * max([abs(rule.intercept), *effects])
    return min(_OF_SPREAD * model.target_spread, max(_OF_ERROR * rule.error, rounding) if rule.rows else math.inf)


def _magnitude(predictor: Predictor) -> float:
    """Return the predictor's largest magnitude in training. A "beyond" one is 0 there, and gives its range's width."""
    return predictor.largest if predictor.ends is None else predictor.ends[1] - predictor.ends[0]


def _terms(model: Model, coef: Sequence[float], allowed: float, with_trends: bool = False) -> list[Term]:
    """Return (predictor, slope) pairs for the terms that can move a prediction by more than `allowed`.

    The "beyond" predictors, which act only outside the training range, are included only `with_trends`.
    """
    return [
        (each, slope)
        for each, slope in zip(model.predictors, coef, strict=True)
        if abs(slope) * _magnitude(each) > allowed and (with_trends or each.transform != "beyond")
    ]


def _left_side(model: Model, rule: Rule, allowed: float) -> str:
    target = model.family.link_text.format(outcome_text(model, quoted=True))
    return f"{target} = {_rounded_text(rule.intercept, 1.0, allowed)}"


def _piece(model: Model, predictor: Predictor, coef: float, allowed: float) -> str:
    """Return one term as text, such as "+ 1.5 * area", rounded so that a prediction moves by at most `allowed`."""
    is_bare = predictor.transform == "effects" and abs(coef) == 1
    factor = "" if is_bare else f"{_rounded_text(abs(coef), _magnitude(predictor), allowed)} * "
    return f"{'-' if coef < 0 else '+'} {factor}{_predictor_text(model, predictor)}"


def _predictor_text(model: Model, predictor: Predictor) -> str:
    """Return a predictor as a factor in an equation."""
    name, column = name_text(predictor.column), model.column(predictor.column)
    if predictor.level is not None:
        return f"({name} == {value_text(predictor.level)})"
    if predictor.transform == "missing":
        return f"({predictor.written(name)})"
    if column.kind != "date" or predictor.transform == "beyond":
        return predictor.written(name)
    if predictor.transform is None:
        return f"days_since_1970({name})"
    return replace(predictor, knot=0.0).written(f"days_since({value_text(column.decode(predictor.knot))}, {name})")


def _rounded_text(number: float, multiplier: float, allowed: float) -> str:
    """Return the number as text with the fewest significant digits, from three up, that are accurate enough.

    The rounding may change `number * multiplier` by no more than `allowed`.
    """
    shortened = (float(f"{number:.{digits}g}") for digits in range(3, 18))
    return value_text(next((short for short in shortened if abs(short - number) * multiplier <= allowed), number))

"""The sections that compare each rule's coefficients with those of the other rows."""

import math

import numpy as np

from torch_clr.tabular.model.fitted import Model
from torch_clr.tabular.model.measures import Coefficient, Figures
from torch_clr.tabular.model.rules import Rule
from torch_clr.tabular.present import wording
from torch_clr.tabular.present.document import Block, Detail, Paragraph, Section, TextTable, remark
from torch_clr.tabular.present.formatting import number_text


def coefficient_sections(model: Model, figures: Figures | None, limit: int | None = 5) -> list[Section]:
    """Return a section for each rule that compares its coefficients with the other rows', in up to `limit` lines.

    Without rows to test them on, the gaps are shown only if the search set out to make them large.
    """
    found, trends = [], {each.label for each in model.predictors if each.transform == "beyond"}
    for index, rule in enumerate(model.rules):
        is_alone = len(model.rules) == 1
        title = "What differs" if is_alone else f"What differs in {wording.part_name(model, index)}"
        if figures is not None and figures.rules[index].coefficients:
            method = "Least squares" if model.family.is_quadratic else "Maximum likelihood"
            lead = f"{method} on the {'same' if figures.source == 'new' else 'held-out'} rows:"
            coefficients = [each for each in figures.rules[index].coefficients if each.name not in trends]
            has_others = not is_alone or figures.coverage.value < 1
            table = _tested_table(model, coefficients, has_others, limit)
            basis = f"The rows are {wording.basis_text(model, figures)}, and the standard errors are robust."
            finding = _differing_text(coefficients, figures.split) if has_others else ""
            after: list[Block] = [Paragraph(finding, "lead"), Detail([remark(basis)])]
            title = title if has_others else "The coefficients, refitted"
        elif model.objective.compares_equations:
            lead = "The slopes that differ most, untested. To test them, keep rows back with confirm (--confirm):"
            table = _untested_table(model, rule, limit)
            after = [Detail([remark("The search chose these rows to make the gaps large." * model.searched)])]
        else:
            continue
        if table.rows:
            name = "" if is_alone else f"{wording.part_title(model, index)}:"
            found.append(Section([remark(name, lead), table, *after], title))
    return found


def _tested_table(model: Model, coefficients: list[Coefficient], has_others: bool, limit: int | None) -> TextTable:
    """Return a table of a rule's refitted coefficients, beside those of the other rows if it `has_others`.

    The slopes come by rising p-value, and the intercept last. A coefficient that the rule's rows can't determine is
    left out.
    """
    header = ["Predictor", "Its rows" if model.covers_all else "Rule's rows", "Std. error"]
    header += ["Other rows", "Std. error", "p, same in both"] * has_others
    (intercept, *slopes), rows = coefficients, []
    for each in [*sorted(slopes, key=lambda each: np.nan_to_num(each.p_value, nan=2)), intercept]:
        numbers = each.value, each.standard_error, each.elsewhere, each.elsewhere_standard_error
        p_value = "<0.001" if each.p_value < 0.001 else f"{each.p_value:.3f}" if each.p_value >= 0 else "unknown"
        if not math.isnan(each.value):
            rows.append([each.name, *map(number_text, numbers), p_value + " *" * each.differs][: len(header)])
    return TextTable(header, rows, limit)


def _untested_table(model: Model, rule: Rule, limit: int | None) -> TextTable:
    """Return a table of the rule's slopes that are not the global fit's, with the largest standardised gap first."""
    slopes, rows = np.transpose([rule.coef, model.global_fit.coef]), []
    gaps = np.ptp(slopes, axis=1) * [predictor.spread for predictor in model.predictors]
    for place in np.argsort(-gaps, kind="stable")[: np.count_nonzero(gaps)]:
        texts = (number_text(slope) if slope else "unused" for slope in slopes[place])
        rows.append([model.label(model.predictors[place]), *texts])
    return TextTable(["Predictor", "Rule", "Global fit"], rows, limit)


def _differing_text(coefficients: list[Coefficient], split: str) -> str:
    """Return a sentence on how many of a rule's slopes differ significantly from the other rows'.

    Intercepts are compared only if there is no slope, since their gap depends on where each predictor has its 0.
    `split` says how the held-out rows were chosen.
    """
    judged, kind = (coefficients[1:], "slope") if coefficients[1:] else (coefficients, "mean")
    count, untested = sum(each.differs for each in judged), sum(math.isnan(each.p_value) for each in judged)
    cause = "one side has too few rows, or there a predictor is constant or decided by the others"
    if untested == len(judged):
        return f"No {kind} could be compared with the other rows': {cause}."
    if kind == "mean":
        return f"The mean {'(*) differs' if count else 'does not clearly differ'} from the other rows', at 5%."
    found = {0: "No slope clearly differs", 1: "One slope (*) differs"}.get(count, f"{count} slopes (*) differ")
    jackknife = "" if split == "at random" else f" and a jackknife {split}"
    text = f"{found} from the other rows', at 5% after Holm's correction{jackknife}."
    return text + f" {untested} could not be compared: {cause}." * bool(untested)

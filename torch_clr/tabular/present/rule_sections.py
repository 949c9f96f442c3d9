"""The sections that give each rule's condition and equation, and that say how to read them."""

from dataclasses import replace

from torch_clr.rules.named import value_text
from torch_clr.tabular.effects import leaves_rows
from torch_clr.tabular.model.fitted import Model
from torch_clr.tabular.model.measures import Figures
from torch_clr.tabular.present import remarks, wording
from torch_clr.tabular.present.document import (
    Block,
    ConditionBlock,
    Detail,
    Paragraph,
    PrintedEquation,
    Section,
    TextTable,
    remark,
)
from torch_clr.tabular.present.printed_equation import EquationPrinter, is_shorter_as_change, shared_rule
from torch_clr.tabular.present.wording import error_text

# The summary only counts the terms of a global fit that has more characters than this, or about five lines.
_LONGEST_GLOBAL_FIT = 440


def rule_sections(model: Model, figures: Figures | None, predicts_outside: bool) -> list[Section]:
    """Return a section for each rule or segment, for any further equation, and for the remarks on them all."""
    definitions = remarks.equation_definitions(model)
    if model.covers_all:
        order = "A row belongs to the first segment whose condition it meets." * (len(model.rules) > 2)
        return [*(_classes(model) if model.scores else _segments(model)), Section([remark(order, *definitions)])]
    printer = EquationPrinter(model)
    rules = [
        _rule(model, index, [remark("the fit is"), printer.printed(rule)], _term_figures(model, figures, index))
        for index, rule in enumerate(model.rules)
    ]
    overlap = "A row may meet several lines of a condition, so their counts can add up to more than the rule's."
    closing = Section([remark(*definitions), Detail([remark(overlap * any(rule.terms[1:] for rule in model.rules))])])
    return [*rules, _other_rows(model, printer, predicts_outside), closing]


def evaluated_conditions(model: Model, figures: Figures) -> list[Section]:
    """Return a section with each rule's condition and, if it has several terms, their errors on the new rows."""
    found = []
    for index, rule in enumerate(figures.rules):
        errors = ", ".join(error_text(model, error) for error in rule.term_errors)
        text = f"the {wording.error_noun(model)} of each term is {errors}" * (len(model.rules[index].terms) > 1)
        section = _condition(model, index)
        found.append(replace(section, blocks=[*section.blocks, Paragraph(text)]))
    return found


def _condition(model: Model, index: int, size: str = "", term_figures: TextTable | None = None) -> Section:
    """Return a section with the condition of the rule at `index`. The text `size` goes into its opening line."""
    block = ConditionBlock("Otherwise, where" if index else "Where", model.rules[index].condition, term_figures)
    if not model.covers_all:
        return Section([block], opening=block.lead + size)
    if len(model.rules) == 1:
        return Section([], opening=f"On all {model.rows:,} rows" if size else "")
    name = f"Segment {index + 1}{size}"
    if index == len(model.rules) - 1:
        return Section([Detail([Paragraph("On all other rows")])], opening=f"{name}: on all other rows")
    return Section([block], opening=f"{name}: {block.lead.lower()}")


def _rule(model: Model, index: int, equation: list[Block], term_figures: TextTable | None = None) -> Section:
    """Return the section that holds one rule's size and condition, and then the blocks of its `equation`."""
    rule, title = model.rules[index], wording.part_title(model, index)
    size = f"{rule.rows:,} of {model.rows:,} rows, {'' if model.covers_all else 'coverage '}{rule.coverage:.1%}"
    condition = _condition(model, index, f" ({size})", term_figures)
    return Section([*condition.blocks, *equation], title, size, condition.opening, index)


def _term_figures(model: Model, figures: Figures | None, index: int) -> TextTable:
    """Return a table of the row counts and errors of a rule's terms, if it has several, and of the whole rule."""
    rule, noun = model.rules[index], wording.error_noun(model)
    header = ["Training rows", f"Training {noun}"]
    rows = [[f"{each.rows:,}", error_text(model, each.error)] for each in rule.terms]
    rows.append([f"{rule.rows:,}", error_text(model, rule.error)])
    if figures is not None:
        header.append(f"{noun.title()} on the new rows" if figures.source == "new" else f"Held-out {noun}")
        # A search that chose the terms has seen the rows of every fold.
        is_fair, held_out = figures.source != "folds" or not model.searched, figures.rules[index]
        errors = [error_text(model, error) if is_fair else "" for error in held_out.term_errors]
        for row, error in zip(rows, [*errors, error_text(model, held_out.error.value)], strict=True):
            row.append(error)
    return TextTable(header, rows if len(rule.terms) > 1 else rows[-1:])


def _other_rows(model: Model, printer: EquationPrinter, predicts_outside: bool) -> Section:
    """Return the section with the uncovered rows' own equation or, if they have none, with the global fit."""
    size = f"{wording.uncovered_share(model):.1%} of the training rows"
    if (rest := model.rest) is not None:
        base = model.rules[0] if is_shorter_as_change(model, rest, model.rules[0]) else None
        equation, first = printer.printed(rest, base), wording.part_name(model, 0)
        source = "an equation of their own:" if base is None else f"the equation of {first}{_ending(equation)}"
        return Section([remark(f"Elsewhere ({rest.rows:,} rows), {source}"), equation], "Other rows", size, part=-1)
    is_used, equation = predicts_outside and leaves_rows(model), printer.printed(model.global_fit)
    lead = f"{'Elsewhere' if is_used else 'For comparison'}, the global fit (one equation for all rows)"
    blocks: list[Block] = [remark(f"{lead}:"), equation]
    if len(" ".join(equation.pieces)) > _LONGEST_GLOBAL_FIT:
        slopes = zip(model.predictors, model.global_fit.coef, strict=True)
        count = sum(bool(slope) and each.transform != "beyond" for each, slope in slopes)
        blocks = [remark(f"{lead}, with {count} predictors."), Detail([equation], fold="The equation")]
    return Section(blocks, "Other rows", size, part=-1) if is_used else Section(blocks, "The global fit", part=-1)


def _segments(model: Model) -> list[Section]:
    """Return the sections with the equation that the segments share, if there is one, and with each segment."""
    printer, shared = EquationPrinter(model), shared_rule(model)
    title, opening = "The equation that all segments share", "All segments share the equation"
    found = [] if shared is None else [Section([printer.printed(shared)], title, opening=opening)]
    for index, rule in enumerate(model.rules):
        equation = printer.printed(rule, shared)
        lead = "the fit is" if shared is None else f"the fit is the shared equation{_ending(equation)}"
        found.append(_rule(model, index, [remark(lead), equation]))
    return found


def _classes(model: Model) -> list[Section]:
    """Return a section with each segment's condition, and then one with the equations of each class's score."""
    is_split = len(model.rules) > 1
    found = [_rule(model, index, []) for index in range(len(model.rules)) if is_split]
    for label, score in zip(model.classes or (), model.scores, strict=True):
        printer, shared = EquationPrinter(score), shared_rule(score)
        blocks: list[Block] = [] if shared is None else [printer.printed(shared)]
        for number, rule in enumerate(score.rules, 1):
            if (equation := printer.printed(rule, shared)).pieces:
                lead = f"In segment {number}" if shared is None else f"Segment {number} adds"
                blocks += [remark(lead * is_split), equation]
        title = f"The score of {value_text(label)}"
        found.append(Section(blocks, title, opening=f"{title}:"))
    return found


def _ending(change: PrintedEquation) -> str:
    """Return how a sentence that names a base equation ends: ", plus" if the `change` has terms, or else "."."""
    return ", plus" if change.pieces else "."

"""The one description of a fitted model, from which the summary, an evaluation's summary and the report are written.

`Description` has the sections that every model gives. `RuleDescription` adds those of rules that cover a share of the
rows, and `SegmentDescription` those of segments that cover every row. `ClassDescription` has an equation for each of
several classes.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace

from torch_clr.rules.named import value_text
from torch_clr.tabular.effects import effects_of, has_factors
from torch_clr.tabular.model.fitted import Model
from torch_clr.tabular.model.measures import Estimate, Figures, NewRowFigures
from torch_clr.tabular.model.parameters import Parameters
from torch_clr.tabular.present import figure_tables, remarks, sections, wording
from torch_clr.tabular.present.document import (
    Block,
    ConditionBlock,
    Detail,
    Document,
    Paragraph,
    ScoreTable,
    Section,
    TextTable,
    Tile,
    remark,
)
from torch_clr.tabular.present.printed_equation import PrintedEquation, printed_equations
from torch_clr.tabular.present.wording import auc_text, error_text, error_with_range, sentence_case, share_with_range

_LISTED_TESTS = 5
# The summary only counts the terms of a global fit that has more characters than this, or about five lines.
_LONGEST_GLOBAL_FIT = 440
# The ridge regression is listed beside segments if its error is below this share of theirs and of one equation's.
_CLEARLY_LOWER = 0.99


def description_of(model: Model, figures: Figures | None) -> "Description":
    """Return the description of a model with these held-out figures or, if they are None, with its training errors."""
    kind = ClassDescription if model.scores else SegmentDescription if model.covers_all else RuleDescription
    return kind(model, figures)


class Description(ABC):
    """The builder of the documents about one model and one set of figures.

    Attributes
    ----------
    subject : str
        What the text calls the model.
    unusual_label : str
        The label of the share of new rows that are unlike the training rows.
    style_of_nothing : str
        The class in `report.css` of the verdict that one equation does as well.
    """

    subject: str
    unusual_label: str
    style_of_nothing: str

    def __init__(self, model: Model, figures: Figures | None) -> None:
        self.model, self.figures, self.noun = model, figures, wording.error_noun(model)

    def of_fit(self, parameters: Parameters) -> Document:
        """Return the whole document: the rules with their equations, the figures, the verdict and the notes."""
        model, figures = self.model, self.figures
        rules, effects = self._equations(parameters.predicts_outside), effects_of(model, parameters.predicts_outside)
        # Where each column has one term and there is no link, the equations tell the effects.
        is_plain = not has_factors(model) and all(len(each.predictors) == 1 for each in effects[0].columns)
        ranges = [] if is_plain else [sections.effect_ranges(model, effects)]
        answer, findings = sections.coefficient_tests(model, figures, _LISTED_TESTS), []
        if not model.objective.compares_equations:
            is_confirmed = figures is not None and figures.source == "confirm" and not model.covers_all
            answer, findings = [], answer if is_confirmed else [*map(_for_report_only, answer)]
        if not model.covers_all:
            findings += [sections.contrasts(model), sections.stability(model), sections.certified_path(model)]
        further = [*findings, sections.notes(model, parameters, figures), sections.missing_cells(model)]
        preface = [*self._preface(), remark(*remarks.constraints(parameters))]
        return Document(preface, rules, self._scores(), self._verdict(), further, answer, ranges)

    def of_evaluation(self) -> Document:
        """Return the shorter document of an evaluation: the conditions, the figures, and every refitted coefficient."""
        conditions = [self._evaluated_condition(index) for index in range(len(self.model.rules))]
        tests = sections.coefficient_tests(self.model, self.figures, limit=None)
        return Document(
            self._preface(),
            conditions,
            self._scores(),
            self._verdict(),
            [*sections.drift(self.model, self.figures), *tests],
        )

    @abstractmethod
    def _equations(self, predicts_outside: bool) -> list[Section]:
        """Return the sections that give each condition and equation, and that say how to read them."""

    @abstractmethod
    def _condition(self, index: int, size: str = "") -> Section:
        """Return a section with the condition of the rule at `index`. The text `size` goes into its opening line."""

    @abstractmethod
    def _training_scores(self) -> list[tuple[str, str]]:
        """Return the figures of the training rows, as pairs of a label and a formatted value."""

    @abstractmethod
    def _held_out_scores(self, figures: Figures) -> tuple[ScoreTable, list[str]]:
        """Return the held-out figures, and the sentences that define the models that they compare with."""

    def _alerts(self) -> list[Paragraph]:
        """Return any paragraph that comes before the verdict: a certificate, or a warning that new rows are not new."""
        if self.figures is not None and self.figures.source == "new":
            were_seen = wording.were_seen(self.model, self.figures)
            return [Paragraph(remarks.SEEN_ROWS, "verdict nothing")] if were_seen else []
        if (certificate := self.model.certificate) is None:
            return []
        return [Paragraph(certificate.statement, f"verdict {'certified' if certificate.certified else 'uncertified'}")]

    def _preface(self) -> list[Paragraph]:
        return [*self._alerts(), remark(*remarks.target_remarks(self.model))]

    def _verdict(self) -> Block:
        if (figures := self.figures) is None:
            cause = f"the {self.subject} was not tested on held-out rows, and its training figures flatter it"
            return Detail([Paragraph(f"No verdict: {cause}.", "verdict")])
        text = " ".join([remarks.verdict_text(self.model, figures), *remarks.readability_cost(self.model, figures)])
        style = self.style_of_nothing if figures.verdict == "nothing" else figures.verdict
        style = (
            "nothing" if isinstance(figures, NewRowFigures) and (figures.refit_helps or figures.has_worsened) else style
        )
        return Paragraph(text, "verdict" if self._alerts() else f"verdict {style}")

    def _scores(self) -> list[Section]:
        model, figures, definition = self.model, self.figures, wording.error_definition(self.model)
        title = "At a glance" if model.covers_all else "The rule and the other rows"
        parts = [sections.parts(model, figures, title)] if model.covers_all or not model.family.is_quadratic else []
        if figures is None:
            rows = self._training_scores()
            scores = ScoreTable(rows, [Tile(sentence_case(label), value) for label, value in rows])
            basis = remark(f"On the training rows, which flatter the {self.subject}. {definition}:")
            return [Section([basis, scores]), *parts]
        scores, definitions = self._held_out_scores(figures)
        for label, error, definition_of_error in self._further_errors(figures):
            rows = [*scores.rows, (f"{self.noun} {label}", error_with_range(model, error))]
            scores = ScoreTable(rows, [*scores.tiles, self._error_tile(f"{self.noun.title()} {label}", error)])
            definitions.append(definition_of_error)
        scores = replace(scores, rows=[*scores.rows, *figure_tables.new_row_shares(model, figures, self.unusual_label)])
        if (
            figures.source == "new"
            and any("ridge" in each for each in definitions)
            and figures.plain_error != figures.global_error
        ):
            definitions.append(
                "That ridge regression is cross-validated on these rows, which are like the training rows."
            )
        if figures.auc is not None:
            definitions.append("AUC is the area under the ROC curve.")
        basis = remark(f"On {wording.basis_text(model, figures)}, with 95% intervals. {definition}:")
        caveats = remark(*remarks.caveats(model, figures))
        return [Section([basis, scores, remark(*definitions), caveats]), *parts]

    def _further_errors(self, figures: Figures) -> Iterator[tuple[str, Estimate, str]]:
        """Yield the errors for new units, for later dates, at training and after a refit, with their definitions."""
        if figures.new_unit_error is not None:
            definition = (
                f"The rows are a panel, in which {figures.units} names the units. New units were measured by holding "
                "out whole units, and the other figures are for new rows of known units."
            )
            yield "for new units", figures.new_unit_error, definition
        if figures.later_error is not None:
            definition = (
                f"The rows are a time series in {figures.series}. Later dates were measured by folds in time, and the "
                "other figures are for dates among the training rows'."
            )
            yield "for later dates", figures.later_error, definition
        if not isinstance(figures, NewRowFigures):
            return
        if (then := figures.error_at_training) is not None and (own := self.model.figures) is not None:
            definition = ""
            if then == own.new_unit_error:
                definition = f"Most rows have a new {own.units}, so the figure at training is that for new units."
            elif then == own.later_error:
                definition = f"Most rows have a later {own.series}, so the figure at training is that for later dates."
            yield "held out at training", then, definition
        if figures.refit_error is not None and (figures.refit_helps or figures.has_worsened):
            yield (
                "after a refit",
                figures.refit_error,
                "The refit is cross-validated on these rows, which no other model here has seen.",
            )

    def _evaluated_condition(self, index: int) -> Section:
        section = self._condition(index)
        if self.figures is None or len(self.model.rules[index].terms) < 2:
            return section
        errors = ", ".join(error_text(self.model, error) for error in self.figures.rules[index].term_errors)
        return replace(section, blocks=[*section.blocks, Paragraph(f"the {self.noun} of each term is {errors}")])

    def _rule(self, index: int, equation: PrintedEquation | None, share_label: str = "") -> Section:
        """Return the section that holds one rule's condition and, if it is given, its equation.

        `share_label` is the text before the rule's share of the rows, such as "coverage ".
        """
        model, rule = self.model, self.model.rules[index]
        size = f"{rule.rows:,} of {model.rows:,} rows, {share_label}{rule.coverage:.1%}"
        section = self._condition(index, f" ({size})")
        blocks = list(section.blocks)
        if equation is not None:
            lead = f"the fit is the shared equation{_ending(equation)}" if equation.is_change else "the fit is"
            blocks += [remark(lead), equation]
        title = sentence_case(wording.part_name(model, index))
        return replace(section, blocks=blocks, title=title, subtitle=size, part=index)

    def _error_tile(self, label: str, error: Estimate, auc: float | None = None, is_own: bool = False) -> Tile:
        details = [wording.error_range(self.model, error), *([] if auc is None else [f"AUC {auc_text(auc)}"])]
        return Tile(label, error_text(self.model, error.value), details, is_own)

    def _labelled_errors(self, errors: dict[str, float]) -> list[tuple[str, str]]:
        return [(f"{self.noun} {label}", error_text(self.model, error)) for label, error in errors.items()]


class RuleDescription(Description):
    """The description of rules that cover a share of the rows, and leave the other rows to another equation."""

    subject = "rule"
    unusual_label = "unusual, among the covered rows"
    style_of_nothing = "nothing"

    def _equations(self, predicts_outside: bool) -> list[Section]:
        model, (*equations, last) = self.model, printed_equations(self.model)[1]
        rules = [self._rule(index, equation, "coverage ") for index, equation in enumerate(equations)]
        definitions: list[Block] = [remark(*remarks.equation_definitions(model))]
        if any(len(rule.terms) > 1 for rule in model.rules):
            overlap = "A row may meet several lines of a condition, so their counts can add up to more than the rule's."
            definitions.append(Detail([remark(overlap)]))
        return [*rules, self._other_rows(last, predicts_outside), Section(definitions)]

    def _condition(self, index: int, size: str = "") -> Section:
        block = ConditionBlock(_where(index), self.model.rules[index].condition, self._term_figures(index))
        return Section([block], opening=block.lead + size)

    def _term_figures(self, index: int) -> TextTable:
        """Return a table of the row counts and errors of a rule's terms, if it has several, and of the whole rule."""
        model, figures, rule = self.model, self.figures, self.model.rules[index]
        header = ["Training rows", f"Training {self.noun}"]
        rows = [[f"{term.rows:,}", error_text(model, term.error)] for term in rule.terms]
        rows.append([f"{rule.rows:,}", error_text(model, rule.error)])
        if figures is not None:
            header.append(
                f"{self.noun.title()} on the new rows" if figures.source == "new" else f"Held-out {self.noun}"
            )
            # A search that chose the terms has seen the rows of every fold.
            is_fair, held_out = figures.source != "folds" or not model.searched, figures.rules[index]
            errors = [error_text(model, error) if is_fair else "" for error in held_out.term_errors]
            for row, error in zip(rows, [*errors, error_text(model, held_out.error.value)], strict=True):
                row.append(error)
        return TextTable(header, rows if len(rule.terms) > 1 else rows[-1:])

    def _other_rows(self, equation: PrintedEquation, predicts_outside: bool) -> Section:
        """Return the section with the uncovered rows' own equation or, if they have none, with the global fit."""
        model = self.model
        size = f"{max(1 - sum(rule.coverage for rule in model.rules), 0):.1%} of the training rows"
        if model.rest is not None:
            base = f"the equation of {wording.part_name(model, 0)}{_ending(equation)}"
            source = base if equation.is_change else "an equation of their own:"
            return Section(
                [remark(f"Elsewhere ({model.rest.rows:,} rows), {source}"), equation], "Other rows", size, part=-1
            )
        is_used = predicts_outside and all(term.literals for rule in model.rules for term in rule.condition.terms)
        lead = f"{'Elsewhere' if is_used else 'For comparison'}, the global fit (one equation for all rows)"
        blocks: list[Block] = [remark(f"{lead}:"), equation]
        if len(" ".join(equation.pieces)) > _LONGEST_GLOBAL_FIT:
            slopes = zip(model.predictors, model.global_fit.coef, strict=True)
            count = sum(bool(slope) and each.transform != "beyond" for each, slope in slopes)
            blocks = [remark(f"{lead}, with {count} predictors."), Detail([equation], fold="The equation")]
        return Section(blocks, "Other rows", size, part=-1) if is_used else Section(blocks, "The global fit", part=-1)

    def _training_scores(self) -> list[tuple[str, str]]:
        model = self.model
        errors = {f"of {wording.part_name(model, at)} on its rows": rule.error for at, rule in enumerate(model.rules)}
        errors |= {"on the uncovered rows": model.rest.error} if model.rest else {}
        errors["of the global fit on all rows"] = model.global_fit.error
        return [("coverage", f"{sum(rule.coverage for rule in model.rules):.1%}"), *self._labelled_errors(errors)]

    def _held_out_scores(self, figures: Figures) -> tuple[ScoreTable, list[str]]:
        model, rest, share = self.model, figures.rest, figures.coverage
        errors = {
            "on the covered rows": figures.error,
            "of the global fit on those rows": figures.global_error,
            "of the best single equation on those rows": figures.plain_error,
            "of a constant on those rows": figures.constant_error,
            f"on the uncovered rows ({'own equation' if model.rest else 'global fit'})": rest and rest.error,
            "on all rows, covered or not": rest and figures.error_all,
            "of the global fit on all rows": figures.global_error_all,
            "of a constant on all rows": figures.constant_error_all,
        }
        rows = [("coverage", share_with_range(share))]
        rows += [(f"{self.noun} {label}", error_with_range(model, each)) for label, each in errors.items() if each]
        tiles = [
            Tile("Coverage", f"{share.value:.1%}", [f"{share.low:.1%} to {share.high:.1%}"]),
            self._error_tile(f"{self.noun.title()}, covered rows", figures.error, is_own=True),
            self._error_tile("Best single equation there", figures.plain_error or figures.global_error),
        ]
        if rest is not None:
            tiles.append(self._error_tile(f"{self.noun.title()}, uncovered rows", rest.error))
        if figures.auc is not None:
            own, overall = auc_text(figures.auc), auc_text(figures.global_auc)
            rows.append(("AUC on all rows", f"{own}, and the global fit's {overall}"))
            tiles.append(Tile("AUC, all rows", own))
        definitions = ["The global fit is one equation for all rows."]
        if figures.plain_error is not None:
            ridge = _ridge_text(model)
            definitions.append(f"The best single equation is that or, if it is closer, a ridge regression {ridge}.")
        if figures.source == "new":
            definitions.append("An unusual row is unlike those that its equation was fitted on.")
        if model.family.is_quadratic:
            rows += self._scores_by_rule(figures)
        return ScoreTable(rows, tiles), definitions

    def _scores_by_rule(self, figures: Figures) -> list[tuple[str, str]]:
        """Return (label, text) pairs: each rule's coverage and error if there are several, and its interval.

        They stand in for the table of the rules' figures, which a model with a squared error lacks.
        """
        rows = []
        for index, rule in enumerate(figures.rules):
            label = f"rule {index + 1}: " if len(figures.rules) > 1 else ""
            if label:
                rows.append((f"{label}coverage", share_with_range(rule.coverage)))
                rows.append((f"{label}error", error_with_range(self.model, rule.error)))
            if figures.source != "new":
                interval = wording.interval_text(self.model, index)
                rows.append((f"{label}{wording.LEVEL:.0%} prediction interval", interval))
        return rows


class SegmentDescription(Description):
    """The description of segments, which between them cover every row."""

    subject = "model"
    unusual_label = "unusual (unlike the training rows)"
    # One equation is as good an answer as several.
    style_of_nothing = "neutral"

    def _equations(self, predicts_outside: bool) -> list[Section]:
        order = "A row belongs to the first segment whose condition it meets." if len(self.model.rules) > 2 else ""
        return [*self._segments(), Section([remark(order, *remarks.equation_definitions(self.model))])]

    def _segments(self) -> list[Section]:
        """Return the sections with the shared equation, if there is one, and with each segment."""
        shared, equations = printed_equations(self.model)
        title, opening = "The equation that all segments share", "All segments share the equation"
        found = [self._rule(index, equation) for index, equation in enumerate(equations)]
        return found if shared is None else [Section([shared], title, opening=opening), *found]

    def _condition(self, index: int, size: str = "") -> Section:
        rules, name = self.model.rules, f"Segment {index + 1}{size}"
        if len(rules) == 1:
            return Section([], opening=f"On all {self.model.rows:,} rows" if size else "")
        if index == len(rules) - 1:
            return Section([Detail([Paragraph("On all other rows")])], opening=f"{name}: on all other rows")
        block = ConditionBlock(_where(index), rules[index].condition)
        return Section([block], opening=f"{name}: {block.lead.lower()}")

    def _training_scores(self) -> list[tuple[str, str]]:
        rules = self.model.rules
        errors = {"of this model": math.sqrt(sum(rule.coverage * rule.error**2 for rule in rules if rule.rows))}
        if len(rules) > 1:
            errors["of one equation for all rows"] = self.model.global_fit.error
        return self._labelled_errors(errors)

    def _held_out_scores(self, figures: Figures) -> tuple[ScoreTable, list[str]]:
        compared, definitions = [("this model", figures.error, figures.auc)], []
        if len(self.model.rules) > 1 or not math.isclose(figures.error.value, figures.global_error_all.value):
            compared.append(("one equation", figures.global_error_all, figures.global_auc))
            definitions.append("One equation is the same kind of fit, but never split into segments.")
        # The ridge regression is listed only where it bears on the verdict.
        ridge, least = figures.plain_error, min(figures.error.value, figures.global_error.value)
        if ridge is not None and (ridge.value < _CLEARLY_LOWER * least or figures.reason == "plain"):
            compared.append(("ridge regression", ridge, None))
            definitions.append(f"The ridge regression is one {_ridge_text(self.model)}.")
        if figures.boosted_error is not None:
            compared.append(("gradient boosting", figures.boosted_error, figures.boosted_auc))
        if figures.constant_error_all is not None:
            compared.append(("a constant", figures.constant_error_all, None))
        rows, tiles = [], []
        for place, (name, error, auc) in enumerate(compared):
            suffix = "" if auc is None else f", AUC {auc_text(auc)}"
            rows.append((f"{self.noun} of {name}", error_with_range(self.model, error) + suffix))
            tiles.append(self._error_tile(f"{self.noun.title()}, {name}", error, auc, is_own=place == 0))
        return ScoreTable(rows, tiles), definitions


class ClassDescription(SegmentDescription):
    """The description of segments in which each of several classes has an equation, which gives its score."""

    def _segments(self) -> list[Section]:
        """Return a section with each segment's condition, and then one with the equations of each class."""
        model = self.model
        found = [self._rule(index, None) for index in range(len(model.rules)) if len(model.rules) > 1]
        for label, score in zip(model.classes or (), model.scores, strict=True):
            shared, equations = printed_equations(score)
            blocks: list[Block] = [] if shared is None else [shared]
            for index, equation in enumerate(equations):
                lead = f"Segment {index + 1} adds" if equation.is_change else f"In segment {index + 1}"
                blocks += [remark(lead * (len(equations) > 1)), equation] * bool(equation.pieces)
            title = f"The score of {value_text(label)}"
            found.append(Section(blocks, title, opening=f"{title}:"))
        return found

    def _held_out_scores(self, figures: Figures) -> tuple[ScoreTable, list[str]]:
        scores, definitions = super()._held_out_scores(figures)
        if (share := figures.accuracy) is not None:
            tile = Tile("Accuracy", f"{share.value:.1%}", [f"{share.low:.1%} to {share.high:.1%}"])
            scores = ScoreTable([*scores.rows, ("accuracy", share_with_range(share))], [*scores.tiles, tile])
        return scores, [*definitions, "The deviance is twice the log loss."]


def _where(index: int) -> str:
    return "Otherwise, where" if index else "Where"


def _ending(change: PrintedEquation) -> str:
    """Return how a sentence that names a base equation ends: ", plus" if the `change` has terms, or else "."."""
    return ", plus" if change.pieces else "."


def _ridge_text(model: Model) -> str:
    return "on every column, categories included" + (", that resists outliers" if model.family.is_quadratic else "")


def _for_report_only(section: Section) -> Section:
    """Return the section in a form that the HTML page shows, and that plain text leaves out."""
    return replace(section, blocks=[Detail(section.blocks)], opening="")

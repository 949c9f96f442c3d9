"""The parts of the report that come from the model and its figures alone."""

from collections.abc import Sequence
from functools import partial
from xml.etree.ElementTree import Element

from torch_clr.rules.named import Conjunction, name_text, value_text
from torch_clr.tabular.coding.labels import number_text
from torch_clr.tabular.model.fitted import Model
from torch_clr.tabular.model.measures import Estimate, Figures, tolerance_text
from torch_clr.tabular.present import drawings, figure_tables, remarks, wording
from torch_clr.tabular.present.disclosure import Disclosure
from torch_clr.tabular.present.figure_tables import Part
from torch_clr.tabular.present.markup import Content, folded_table, picture, table, tag
from torch_clr.tabular.present.plot_style import rule_colour
from torch_clr.tabular.present.printed_equation import EffectTable, PrintedEquation, PrintedModel
from torch_clr.tabular.present.printed_ranges import range_definitions, range_notes, range_table
from torch_clr.tabular.present.wording import error_text, quantity_text, sentence_case

_LISTED = 6
_MOST_SLOPES = 12


def verdict(model: Model, figures: Figures | None) -> list[Element]:
    """With a tolerance, its certificate is the answer and comes first."""
    if figures is None:
        name = "model" if model.covers_all else "rule"
        statement = f"No verdict: the {name} was not tested on held-out rows, and its training figures flatter it."
        return [tag("p.verdict untested", statement)]
    statement = " ".join([remarks.verdict_text(model, figures), *remarks.readability_cost(model, figures)])
    if wording.were_seen(model, figures):
        return [tag("p.verdict nothing", remarks.SEEN_ROWS), tag("p.verdict", statement)]
    if model.certificate is not None and figures.source != "new":
        style = "certified" if model.certificate.certified else "uncertified"
        return [tag(f"p.verdict {style}", model.certificate.statement), tag("p.verdict", statement)]
    # For a model of every row, one equation is as good an answer as several.
    style = "neutral" if model.covers_all and figures.verdict == "nothing" else figures.verdict
    return [tag(f"p.verdict {style}", statement)]


def headline(model: Model, figures: Figures | None) -> list[Element]:
    noun, definition = wording.error_noun(model).title(), f"{wording.error_definition(model)}."
    if figures is None:
        tiles = [_tile(sentence_case(label), text) for label, text in figure_tables.training_errors(model)]
        return [tag("dl.tiles", *tiles), tag("p.muted basis", f"On the training rows. {definition}")]

    def tile(label: str, error: Estimate, auc: float | None = None) -> Element:
        details = wording.error_range(model, error), None if auc is None else f"AUC {figure_tables.auc_text(auc)}"
        return _tile(label, error_text(model, error.value), *details, is_own=error is figures.error)

    basis = [f"On {wording.basis_text(model, figures)}, with 95% intervals.", definition]
    basis += [*remarks.rival_definitions(model, figures), *remarks.caveats(model, figures)]
    basis += [f"{sentence_case(label)}: {text}." for label, text in figure_tables.checks_of(model, figures)]
    remark = tag("p.muted basis", " ".join(basis))
    if model.covers_all:
        tiles = [tile(f"{noun}, {name}", error, auc) for name, error, auc in figure_tables.rivals_of(model, figures)]
        return [tag("dl.tiles", *tiles), remark]
    share = figures.coverage
    tiles = [
        _tile("Coverage", f"{share.value:.1%}", f"{share.low:.1%} to {share.high:.1%}"),
        tile(f"{noun}, covered rows", figures.error),
        tile("Best single equation there", figures.plain_error or figures.global_error),
    ]
    tiles += [tile(f"{noun}, uncovered rows", figures.rest.error)] if figures.rest else []
    tiles += [_tile("AUC, all rows", figure_tables.auc_text(figures.auc))] * (figures.auc is not None)
    listing = table(["Figure", "Value (95% interval)"], figure_tables.rule_errors(model, figures))
    return [tag("dl.tiles", *tiles), remark, tag("details", tag("summary", "All the figures"), listing)]


def overview(model: Model, figures: Figures | None) -> Element | None:
    """The table of the parts, where the rules' own cards would not say as much."""
    if not figure_tables.has_part_table(model):
        return None
    header, lines = figure_tables.part_table(model, figures)
    rows: list[list[Content]] = []
    for part, (name, *cells) in zip(figure_tables.parts_of(model, figures), lines, strict=True):
        swatch = tag("span.swatch", style=f"--accent: {rule_colour(part.index)}")
        rows.append([tag("span", swatch, sentence_case(name)), *(cell.replace("+/- ", "±") for cell in cells)])
    basis = "On the training rows." if figures is None else f"On {wording.basis_text(model, figures)}."
    remark = " ".join([basis, *remarks.part_definitions(model, figures)])
    title = "At a glance" if model.covers_all else "The rule and the other rows"
    return tag("section", tag("h2", title), table(header, rows), tag("p.muted", remark))


def rules(model: Model, figures: Figures | None, predicts_outside: bool) -> list[Element]:
    """Return a card for the shared equation and for each part, then how to read them, and then their ranges."""
    parts = [part for part in figure_tables.parts_of(model, figures) if part.index >= 0 or predicts_outside]
    order = [remarks.FIRST_THAT_HOLDS] * (model.covers_all and len(model.rules) > 2)
    printed, sections = PrintedModel.of(model), []
    if printed.shared is not None:
        sections.append(
            tag("section", tag("h2", "The equation that all segments share"), *_equation(model, printed.shared))
        )
    sections += [_card(model, figures, part, printed.parts[part.index]) for part in parts]
    if text := " ".join([*order, *remarks.equation_definitions(model)]):
        sections.append(tag("p.muted basis", text))
    if definitions := " ".join(range_definitions(model)):
        table = [] if (ranges := range_table(model)) is None else folded_table(*ranges, _MOST_SLOPES)
        sections.append(tag("section", tag("h2", "Ranges of the columns"), *table, tag("p.muted", definitions)))
    return sections


def differences(model: Model, figures: Figures | None) -> list[Element]:
    """For each rule, its coefficients against the other rows'. Untested ones are shown only if they were the aim."""
    sections = []
    for index, fit in enumerate(model.rules):
        title = "What differs" + f" in {wording.part_name(model, index)}" * (len(model.rules) > 1)
        if figures is not None and figures.rules[index].coefficients:
            basis, finding = wording.basis_text(model, figures), figure_tables.differing_text(model, figures, index)
            remark = f"{figure_tables.method_text(model)} on {basis}, with robust standard errors."
            title = title if finding else "The coefficients, refitted"
            content = [
                tag("p.lead", finding),
                *folded_table(*figure_tables.coefficient_table(model, figures, index), _LISTED),
            ]
        elif model.objective.compares_equations and model.predictors:
            chosen = "The search chose these rows to make the gaps large. " * model.searched
            remark = f"{chosen}To test the gaps, {figure_tables.HOW_TO_TEST}."
            content = folded_table(*figure_tables.difference_table(model, fit), _LISTED)
        else:
            continue
        sections.append(tag("section", tag("h2", title), *content, tag("p.muted", remark)))
    return sections


def coefficients(model: Model) -> Element:
    names, _, fits = zip(*drawings.compared_fits(model), strict=True)
    rows: list[list[Content]] = [[tag("i", "intercept"), *(number_text(fit.intercept) for fit in fits)]]
    for place in drawings.effects_of(model)[1]:
        label = model.label(model.predictors[place])
        rows.append([label, *(number_text(fit.coef[place]) * bool(fit.coef[place]) for fit in fits)])
    header, plot = ["Predictor", *map(sentence_case, names)], slopes_picture(model)
    if model.covers_all:
        listing = tag("details", tag("summary", "All the coefficients"), table(header, rows))
        return tag("section", tag("h2", "The slopes, side by side" if len(fits) > 1 else "The slopes"), plot, listing)
    listing = tag("div", *folded_table(header, rows, _MOST_SLOPES + 1))
    return tag("section", tag("h2", "Coefficients"), tag("div.pair" if len(fits) <= 3 else "div.stack", listing, plot))


def slopes_picture(model: Model) -> Element | None:
    effects, order = drawings.effects_of(model)
    if not len(order):
        return None
    caption = "The slopes on one scale. Each bar is a slope times its predictor's standard deviation in all rows."
    caption += f" These are the largest {_MOST_SLOPES} of {len(order)}." * (len(order) > _MOST_SLOPES)
    draw, rows = partial(drawings.draw_slopes, model, _MOST_SLOPES), min(len(order), _MOST_SLOPES)
    if model.covers_all:
        return picture(draw, caption, 1.35 + 0.27 * rows, min(4.2 + 1.2 * len(effects), 9.4))
    return picture(draw, caption, 1.3 + (0.1 + 0.1 * len(effects)) * rows)


def who(model: Model) -> Element | None:
    rows = []
    # The first is the target's median, which says little of events and counts.
    for each in Disclosure.of(model).contrasts[not model.family.is_quadratic :]:
        if each.level is None:
            rows.append([f"{each.column}, median", quantity_text(each.covered), quantity_text(each.rest)])
        else:
            rows.append(
                [f"{name_text(each.column)} == {value_text(each.level)}", f"{each.covered:.0%}", f"{each.rest:.0%}"]
            )
    remark = tag("p.muted", "On the training rows, for the columns in which they differ most.")
    listing = table(["Column", "Covered rows", "The rest"], rows)
    return tag("section", tag("h2", "The covered rows and the rest"), listing, remark) if rows else None


def stability(model: Model) -> Element | None:
    if (found := model.stability) is None:
        return None
    columns = [
        [name + " (in the rule)" * (name in model.in_conditions), f"{share:.0%}"]
        for name, share in found.columns.items()
    ]
    thresholds = [
        [
            f"{name_text(each.column)} {each.operator} {value_text(each.value)}",
            f"{each.share:.0%}",
            "" if each.low is None else f"{quantity_text(each.low)} to {quantity_text(each.high)}",
        ]
        for each in found.thresholds
    ]
    remark = (
        f"{remarks.stability_text(found)} Of the table's rows, {found.usually:.0%} are covered by at least 80% of the "
        f"resamples, {found.sometimes:.0%} now and then, and the rest seldom."
    )
    return tag(
        "section",
        tag("h2", "Would another sample give this rule?"),
        tag("p.lead", found.statement),
        tag("p", remark),
        tag(
            "div.pair",
            tag("div", *folded_table(["Column in the condition", "Resamples"], columns, _LISTED)),
            tag("div", *folded_table(["Threshold", "Resamples", "Middle 90%"], thresholds, _LISTED))
            if thresholds
            else None,
        ),
    )


def path(model: Model) -> Element | None:
    if (certificate := model.certificate) is None or len(certificate.path) < 2:
        return None
    header = ["μ", "Coverage", f"Within {tolerance_text(certificate.within, certificate.relative)}", "Certified"]
    rows = [
        [
            f"{point.mu:g}" + " (this rule)" * (point.mu == certificate.mu),
            f"{point.coverage:.1%}",
            f"{point.reached:.1%}" if point.reached >= 0 else "unknown",
            "yes" if point.certified else "no",
        ]
        for point in certificate.path
    ]
    remark = tag("p.muted", "On the rows kept back. A narrow rule can fail because it covers too few of them.")
    return tag("section", tag("h2", "The rules that were tested"), table(header, rows), remark)


def _tile(label: str, value: str, *details: str | None, is_own: bool = False) -> Element:
    small = (tag("dd.muted", text) for text in details if text)
    return tag("div.own" if is_own else "div", tag("dt", label), tag("dd.value", value), *small)


def _card(model: Model, figures: Figures | None, part: Part, equation: PrintedEquation) -> Element:
    fit, size = part.fit, f"{part.share:.1%} of the training rows"
    content: list[Content]
    if part.index < 0:
        source = remarks.rest_source(model, equation) if model.rest else "the global fit, one equation for all rows"
        content = [tag("p", f"No rule covers them, and they are predicted by {source}{_ending(equation)}")]
    elif not model.covers_all:
        content = [_term_table(model, figures, part)]
    elif part.index < len(model.rules) - 1:
        terms = [_term(term, place) for place, term in enumerate(fit.condition.terms)]
        terms[0].text = "Otherwise, where " if part.index else "Where "
        content = [*terms]
    else:
        content = [tag("div.term", "All other rows") if part.index else None]
    if equation.is_change and part.index >= 0:
        content.append(tag("p.muted", f"The fit is the shared equation{_ending(equation)}"))
    content += _equation(model, equation, range_notes(model, fit))
    is_told = part.index < 0 or figure_tables.has_part_table(model)
    if not is_told and (reach := wording.interval_text(model, part.index).replace("+/- ", "±")) != wording.UNKNOWN:
        remark = f"About nine in ten new rows that it covers fall within {reach} of the prediction."
        content.append(tag("p.muted", remark))
    title = tag("h2", sentence_case(part.name), " ", tag("span.muted", size))
    return tag("section.rule", title, *content, style=f"--accent: {rule_colour(part.index)}")


def _term_table(model: Model, figures: Figures | None, part: Part) -> Element:
    fit, noun = part.fit, wording.error_noun(model)
    header = ["Otherwise, where" if part.index else "Where", "Training rows", f"Training {noun}"]
    terms = [_term(term, place) for place, term in enumerate(fit.condition.terms)]
    rows: list[list[Content]] = [
        [label, f"{each.rows:,}", error_text(model, each.error)] for label, each in zip(terms, fit.terms, strict=True)
    ]
    rows.append(["The whole rule", f"{fit.rows:,}", error_text(model, fit.error)])
    if figures is not None and part.held_out is not None:
        header.append(f"{noun.title()} on the new rows" if figures.source == "new" else f"Held-out {noun}")
        # A search that chose the terms has seen the rows of every fold.
        is_fair = figures.source != "folds" or not model.searched
        errors = [error_text(model, error) if is_fair else "" for error in part.held_out.term_errors]
        for row, error in zip(rows, [*errors, error_text(model, part.held_out.error.value)], strict=True):
            row.append(error)
    return table(header, rows if len(terms) > 1 else [[terms[0], *rows[-1][1:]]])


def _ending(equation: PrintedEquation) -> str:
    """Return the end of a sentence that stands above an equation, or above a change of the equation that it names."""
    return ", plus" if equation.is_change and equation.pieces else "."


def _equation(model: Model, equation: PrintedEquation, ranges: Sequence[tuple[str, list[str]]] = ()) -> list[Element]:
    """Return an equation with its notes and its tables of effects."""
    pieces = equation.pieces
    line = tag("p.equation", *(item for piece in pieces for item in (tag("span", piece), " ")))
    if len(pieces) > _MOST_SLOPES + 2 and not model.covers_all:
        title = (
            f"The changes, with {len(pieces)} terms"
            if equation.is_change
            else f"The equation, with {len(pieces) - 1} predictors"
        )
        line = tag("details", tag("summary", title), line)
    notes = [
        tag("p.muted", f"{sentence_case(label)}: {', '.join(items)}.") for label, items in [*equation.notes, *ranges]
    ]
    return [*[line] * bool(pieces), *notes, *map(_effects, equation.tables)]


def _effects(effects: EffectTable) -> Element:
    """Return a whole table of effects, behind a fold."""
    rows = effects.rows
    title = f"{effects.header[1]}: {len(rows):,} level{'s' * (len(rows) > 1)}, from {rows[-1][1]} to {rows[0][1]}"
    remark = tag("p.muted", effects.remark)
    return tag("details.effects", tag("summary", title), table(effects.header, rows), remark)


def _term(term: Conjunction, place: int) -> Element:
    """A long set is folded."""
    content: list[Content] = [tag("b", "or ") if place else None]
    phrases = zip(term.phrases() or ["always true"], term.phrases(brief=True) or ["always true"], strict=True)
    for index, (whole, brief) in enumerate(phrases):
        phrase = tag("code", whole)
        content += [
            " and " if index else None,
            phrase if brief == whole else tag("details.set", tag("summary", tag("code", brief)), phrase),
        ]
    return tag("div.term", *content)

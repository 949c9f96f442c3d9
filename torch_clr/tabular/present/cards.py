"""The parts of the report that are text and tables."""

from xml.etree.ElementTree import Element

import numpy as np

from torch_clr.logic.named import Conjunction, name_text, value_text
from torch_clr.tabular.model.findings import tolerance_text
from torch_clr.tabular.model.fitted import Model
from torch_clr.tabular.model.measures import Estimate, Figures
from torch_clr.tabular.model.rules import Rule
from torch_clr.tabular.present import wording
from torch_clr.tabular.present.evaluation import Evaluation
from torch_clr.tabular.present.markup import Content, folded_table, table, tag
from torch_clr.tabular.present.plots import rule_colour
from torch_clr.tabular.present.summary import checks_of
from torch_clr.tabular.present.wording import error_text, quantity_text

_LISTED = 6
_LONGEST_EQUATION = 12


def verdict(model: Model, figures: Figures | None) -> list[Element]:
    """With a tolerance, its certificate is the answer and comes first."""
    if figures is None:
        statement = "No verdict: the rule was not tested on held-out rows, and its training figures flatter it."
        return [tag("p.verdict untested", statement)]
    if wording.were_seen(model, figures):
        return [tag("p.verdict nothing", wording.SEEN_ROWS), tag("p.verdict", figures.statement)]
    if model.certificate is None or figures.source == "new":
        return [tag(f"p.verdict {figures.verdict}", figures.statement)]
    style = "certified" if model.certificate.certified else "uncertified"
    return [tag(f"p.verdict {style}", model.certificate.statement), tag("p.verdict", figures.statement)]


def headline(model: Model, figures: Figures | None) -> list[Element]:
    units = "as a percentage" if model.scale == "log" else f"in the units of {model.target}"
    remarks = [f"Every error is a root mean square, {units}."]
    if figures is None:
        coverage = sum(each.coverage for each in model.rules)
        squares = sum(each.coverage * each.error**2 for each in model.rules if each.rows)
        tiles = [
            _tile("Coverage", f"{coverage:.1%}"),
            _tile("Error, covered rows", error_text(model, np.sqrt(squares / coverage))),
            _tile("Global fit, all rows", error_text(model, model.global_fit.error)),
        ]
        return [tag("dl.tiles", *tiles), tag("p.muted basis", " ".join(["On the training rows.", *remarks]))]
    errors: dict[str, Estimate | None] = {"Error, covered rows": figures.error}
    if figures.plain_error is None:
        errors |= {"Global fit, same rows": figures.global_error, "Global fit, all rows": figures.global_error_all}
    else:
        errors |= {"Best plain fit, same rows": figures.plain_error, "A constant, same rows": figures.constant_error}
        here, everywhere = (error_text(model, each.value) for each in (figures.global_error, figures.global_error_all))
        remarks.append(f"The global fit's is {here} on the same rows, and {everywhere} on all.")
    share = figures.coverage
    tiles = [_tile("Coverage", f"{share.value:.1%}", f"{share.low:.1%} to {share.high:.1%}")]
    for label, error in errors.items():
        if error is not None:
            tiles.append(_tile(label, error_text(model, error.value), wording.error_range(model, error)))
    if isinstance(figures, Evaluation):
        remarks += [f"{label.capitalize()}: {text}." for label, text in checks_of(model, figures)]
    basis = f"On {wording.basis_text(model, figures)}, with 95% intervals."
    return [
        tag("dl.tiles", *tiles),
        tag("p.muted basis", " ".join([basis, *remarks, *wording.caveats(model, figures)])),
    ]


def rule(model: Model, figures: Figures | None, index: int) -> Element:
    fit, held_out = model.rules[index], figures.rules[index] if figures else None
    header = ["Otherwise, where" if index else "Where", "Training rows", "Training error"]
    terms = [_term(term, place) for place, term in enumerate(fit.condition.terms)]
    rows: list[list[Content]] = [
        [label, f"{part.rows:,}", error_text(model, part.error)] for label, part in zip(terms, fit.terms, strict=True)
    ]
    rows.append(["The whole rule", f"{fit.rows:,}", error_text(model, fit.error)])
    if figures is not None and held_out is not None:
        header.append("Error on the new rows" if figures.source == "new" else "Held-out error")
        # A search that chose the terms has seen the rows of every fold.
        is_fair = figures.source != "folds" or not model.searched
        errors = [error_text(model, error) if is_fair else "" for error in held_out.term_errors]
        for row, error in zip(rows, [*errors, error_text(model, held_out.error.value)], strict=True):
            row.append(error)
    remark = f"It covers {fit.coverage:.1%} of the training table."
    if model.figures is not None and np.isfinite(radius := model.figures.rules[index].radius(0.9)):
        reach = wording.radius_text(model, radius).replace("+/- ", "±")
        remark += f" About nine in ten new rows that it covers fall within {reach} of the prediction."
    return tag(
        "section.rule",
        tag("h2", "The rule" if len(model.rules) == 1 else f"Rule {index + 1}"),
        table(header, rows if len(terms) > 1 else [[terms[0], *rows[-1][1:]]]),
        _equation(model, fit),
        tag("p.muted", remark),
        style=f"--accent: {rule_colour(index)}",
    )


def differences(model: Model, figures: Figures | None) -> list[Element]:
    """For each rule, its coefficients against the other rows'. Untested ones are shown only if they were the aim."""
    sections = []
    for index, fit in enumerate(model.rules):
        title = tag("h2", "What differs" + ("" if len(model.rules) == 1 else f" in rule {index + 1}"))
        if figures is not None and (coefficients := figures.rules[index].coefficients):
            remark = f"Least squares on {wording.basis_text(model, figures)}, with robust standard errors."
            content = [
                tag("p.lead", wording.differing_text(coefficients, figures.split)),
                *folded_table(*wording.coefficient_table(coefficients), _LISTED),
            ]
        elif model.objective == "gain" and model.predictors:
            chosen = "The search chose these rows to make the gaps large. " * model.searched
            remark = f"{chosen}To test the gaps, {wording.HOW_TO_TEST}."
            content = folded_table(*wording.difference_table(model, fit), _LISTED)
        else:
            continue
        sections.append(tag("section", title, *content, tag("p.muted", remark)))
    return sections


def who(model: Model) -> Element | None:
    rows = []
    for each in model.contrasts:
        if each.level is None:
            rows.append([f"{each.column}, median", quantity_text(each.covered), quantity_text(each.rest)])
        else:
            rows.append(
                [f"{name_text(each.column)} == {value_text(each.level)}", f"{each.covered:.0%}", f"{each.rest:.0%}"]
            )
    remark = tag("p.muted", "The target, and the columns in which the training rows differ most.")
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
        f"{wording.stability_text(found)} Of the table's rows, {found.usually:.0%} are covered by at least 80% of the "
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
    remark = tag("p.muted", "On the rows kept back. A narrow rule can fail for want of rows to vouch for it.")
    return tag("section", tag("h2", "The rules that were tested"), table(header, rows), remark)


def _tile(label: str, value: str, interval: str | None = None) -> Element:
    return tag("div", tag("dt", label), tag("dd.value", value), interval and tag("dd.muted", interval))


def _equation(model: Model, fit: Rule) -> Element:
    pieces = wording.equation_pieces(model, fit)
    equation = tag("p.equation", *(item for piece in pieces for item in (tag("span", piece), " ")))
    if len(pieces) <= _LONGEST_EQUATION + 2:
        return equation
    return tag("details", tag("summary", f"The equation, with {len(pieces) - 1} predictors"), equation)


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

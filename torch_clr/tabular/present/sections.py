"""The smaller sections of the summary and the report. One that has nothing to say has no blocks."""

from torch_clr.rules.named import name_text, value_text
from torch_clr.support.notices import shortened
from torch_clr.tabular.effects import Effects, has_factors
from torch_clr.tabular.model.fitted import Model
from torch_clr.tabular.model.measures import Figures, NewRowFigures, tolerance_text
from torch_clr.tabular.model.named_labels import Disclosure
from torch_clr.tabular.model.parameters import Parameters
from torch_clr.tabular.present import formatting, remarks, wording
from torch_clr.tabular.present.document import Block, Detail, Paragraph, Plot, Section, TextTable, remark
from torch_clr.tabular.present.wording import quantity_text

_LISTED, _LISTED_COLUMNS, _LONGEST_VALUE = 5, 12, 24


def effect_ranges(model: Model, outputs: list[Effects]) -> Section:
    """Return the section with each column's lowest and highest effect at the occupied bins of its training histogram.

    `outputs` has the `Effects` on the target, or those on each class's score. The section has no blocks if the
    equations tell the effects, since each column has one term and there is no link.
    """
    if not has_factors(model) and all(len(each.predictors) == 1 for each in outputs[0].columns):
        return Section([])
    rows: list[tuple[float, list[str]]] = []
    for effects in outputs:
        for effect in effects.columns:
            points = [(0.0, effect.base)]
            for place in range(len(effects.parts)):
                cells = effect.occupied(place)
                points += zip(effect.at(cells)[place].tolist(), cells, strict=True)
            ends = (find(points, key=lambda point: round(point[0], 12)) for find in (min, max))
            pairs = ((wording.effect_text(effects.model, value), effect.text(cell)) for value, cell in ends)
            texts = [f"{value} at {shortened(cell, _LONGEST_VALUE)}" for value, cell in pairs]
            name = name_text(effect.column.name) + f", on {effects.model.target}" * bool(model.scores)
            rows.append((effect.size(), [name, shortened(effect.text(effect.base), _LONGEST_VALUE), *texts]))
    noun = "effect on a score" if model.scores else wording.effect_noun(model)
    where = "any segment's" if len(outputs[0].parts) > 1 else "the"
    lead = f"Each column's whole {noun}, against its base, over the bulk of {where} training rows:"
    ordered = [row for _, row in sorted(rows, key=lambda each: -each[0])]
    table = TextTable(["Column", "Base", "Lowest", "Highest"], ordered, _LISTED_COLUMNS, words=4)
    return Section([remark(lead), table] if rows else [])


def periods(model: Model, figures: NewRowFigures, plot: Plot | None = None) -> Section:
    """Return an evaluation's section on the error in each period, if it has several. A `plot` goes above the table."""
    noun, rows = wording.mean_noun(model), []
    for each in figures.periods:
        times = " to ".join(dict.fromkeys(map(quantity_text, (each.first, each.last))))
        bias = wording.mean_text(model, each.bias.value, signed=True) + " *" * (each.bias.low * each.bias.high > 0)
        rows.append([times, f"{each.rows:,}", wording.error_with_range(model, each.error), bias])
    table = TextTable(["Period", "Rows", wording.error_noun(model).title(), "Bias"], rows)
    note = f"The bias is the predicted {noun} less the observed one. A * marks one that is not zero."
    blocks: list[Block] = [*([plot] if plot else []), table, remark(note)]
    return Section(blocks, "By period", opening="By period:") if len(rows) > 1 else Section([])


def shifts(figures: NewRowFigures) -> Section:
    """Return an evaluation's section on the columns that have moved most since training."""
    rows, title = [], "The columns that moved most"
    for each in figures.shifts:
        label = {"mean": "mean", "commonest": "share of the commonest level", "missing": "share missing"}[each.measure]
        text = quantity_text if each.measure == "mean" else "{:.0%}".format
        rows.append([f"{each.column}, {label}", text(each.before), text(each.now), f"{each.size:+.1f}"])
    table = TextTable(["Column", "In training", "Now", "Standard deviations"], rows)
    return Section([table], title, opening=f"{title}:") if rows else Section([])


def closing(model: Model, parameters: Parameters, figures: Figures | None) -> list[Section]:
    """Return the sections that end the summary and the report."""
    findings = [] if model.covers_all else [_contrasts(model), _stability(model), _certified_path(model)]
    return [*findings, _notes(model, parameters, figures), _missing_cells(model)]


def _contrasts(model: Model) -> Section:
    """Return the report's section on the columns in which the covered rows differ most from the other rows."""
    rows = []
    # The first contrast is the target's median, which says little of events and counts.
    for each in Disclosure(model).contrasts[0 if model.family.is_quadratic else 1 :]:
        if each.level is None:
            rows.append([f"{each.column}, median", quantity_text(each.covered), quantity_text(each.rest)])
        else:
            label = f"{name_text(each.column)} == {value_text(each.level)}"
            rows.append([label, f"{each.covered:.0%}", f"{each.rest:.0%}"])
    table = TextTable(["Column", "Covered rows", "The rest"], rows)
    basis = remark("On the training rows, for the columns in which they differ most.")
    return Section([Detail([table, basis])] if rows else [], "The covered rows and the rest")


def _stability(model: Model) -> Section:
    """Return the section on how often resamples of the table give the same rows, columns and thresholds."""
    if (found := model.stability) is None:
        return Section([])
    columns, thresholds = [], []
    for name, share in found.columns.items():
        columns.append([name + " (in the rule)" * (name in model.in_conditions), f"{share:.0%}"])
    for each in found.thresholds:
        bound = f"{name_text(each.column)} {each.operator} {value_text(each.value)}"
        middle = "" if each.low is None else f"{quantity_text(each.low)} to {quantity_text(each.high)}"
        thresholds.append([bound, f"{each.share:.0%}", middle])
    tables = [TextTable(["Column in the condition", "Resamples"], columns, _LISTED)]
    if thresholds:
        tables.append(TextTable(["Threshold", "Resamples", "Middle 90%"], thresholds, _LISTED))
    overlap = (
        f"Over {len(found.conditions)} resamples, the covered rows overlap the rule's by {found.overlap:.0%} "
        f"(Jaccard index). {found.statement}"
    )
    shares = remark(
        f"Of the table's rows, {found.usually:.0%} are covered by at least 80% of the resamples, "
        f"{found.sometimes:.0%} now and then, and the rest seldom."
    )
    blocks: list[Block] = [Paragraph(overlap), Detail([shares, Detail(tables, layout="pair")])]
    return Section(blocks, "Would another sample give this rule?")


def _certified_path(model: Model) -> Section:
    """Return the report's section on the rules that were tested against a tolerance, if there were several."""
    if (certificate := model.certificate) is None or len(certificate.path) < 2:
        return Section([])
    header = ["μ", "Coverage", f"Within {tolerance_text(certificate.within, certificate.relative)}", "Certified"]
    rows = []
    for point in certificate.path:
        mu = f"{point.mu:g}" + " (this rule)" * (point.mu == certificate.mu)
        reached = f"{point.reached:.1%}" if point.reached >= 0 else "unknown"
        rows.append([mu, f"{point.coverage:.1%}", reached, "yes" if point.certified else "no"])
    basis = remark("On the rows kept back. A narrow rule can fail because it covers too few of them.")
    return Section([Detail([TextTable(header, rows), basis])], "The rules that were tested")


def _notes(model: Model, parameters: Parameters, figures: Figures | None) -> Section:
    """Return the section with any advice and, for the report, the fit's notices and how the figures were made."""
    # A certificate that failed is a notice too, and already heads the page of the fit's own figures.
    shown = model.certificate and figures is model.figures and model.certificate.statement
    texts = [notice for notice in model.notices if notice != shown]
    if figures is not None and figures.source == "folds":
        repeated = "the whole search" if model.searched else "the fit of the equation"
        texts.append(
            f"For the held-out figures, {repeated} was repeated without each fold, and tested on that fold. The "
            "equations above are fitted on all rows."
        )
        if model.searched and figures.plain_error:
            texts[-1] += " The intervals allow for how far the folds' rules differ from the final ones."
    if model.family.has_relative_errors:
        texts.append("The equations give the logarithm, so a prediction is a median and not a mean.")
    return Section([remark(*remarks.advice(model, parameters)), Detail([*map(remark, texts)])], "Notes")


def _missing_cells(model: Model) -> Section:
    """Return the section that counts the missing cells, and says which value the equations put in their place."""
    if not model.incomplete_rows:
        return Section([])
    disclosure, regressors = Disclosure(model), {each.column for each in model.predictors if not each.effects}
    counts, rows = {column.name: column.missing for column in model.columns if column.missing}, []
    for column in [model.column(name) for name in counts if name in model.needed][:_LISTED]:
        is_shown = disclosure.allows_value(column.name, column.typical)
        typical = value_text(column.typical) if is_shown else "the commonest category"
        imputed = f"; counts as {typical} in the equations" if column.name in regressors else ""
        rows.append([name_text(column.name), f"{column.missing:,} missing{imputed}"])
    lead = f"Rows with a missing cell: {model.incomplete_rows:,}"
    blocks: list[Block] = [Paragraph(f"{lead}, but in no column that the model reads.")]
    if rows:
        blocks = [Paragraph(f"{lead}. No comparison holds on such a cell."), TextTable([], rows)]
    if 0 < len(rows) < len(counts):
        blocks.append(remark(f"Cells are missing in {len(counts) - len(rows)} more of the columns."))
    if len(rows) < len(counts):
        blocks.append(Detail([remark(formatting.missing_cells(model.incomplete_rows, counts))]))
    return Section(blocks, "Missing cells")

"""Rows that add up or average other rows. A report has them, and a fit must not take them for observations."""

import re
from collections.abc import Iterator
from itertools import chain

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from torch_clr.cli.messages import flag
from torch_clr.cli.reading.formats import as_strings

TOTAL = re.compile(r"(?im)^\s*(?:grand |sub-? ?)?(?:totals?|sum)\s*:?\s*$")
_FEWEST_SUMMANDS, _FEWEST_SUBTOTALS = 5, 3
# A published total is often rounded, or includes a few cells that are suppressed. An average may be rounded by this
# share of its standard error.
_ROUNDING, _ROUNDED_MEAN = 0.005, 0.03
# A subtotal is marked in its first few cells or words, and the first subtotals tell as much as all.
_FIRST_MARKS, _FIRST_SUBTOTALS = 6, 20


class RunningTotals:
    """Running sums of the number columns, by which a last row of totals is recognised in any language."""

    sums: np.ndarray | int = 0

    def add(self, cells: pd.DataFrame, values: pd.DataFrame, check: bool) -> None:
        """Add the number columns of a chunk's parsed `values` to the sums. `cells` is that chunk as in the file.

        If `check`, raise a ValueError if the last row looks like totals: one of its numbers is the sum of the column
        above, or one of its cells is a label such as "Total" that the column has nowhere else in the chunk.
        """
        numbers = values.select_dtypes(float).to_numpy()
        signs = np.count_nonzero(numbers > 0, axis=0), (numbers < 0).any(axis=0)
        self.sums += np.stack([numbers.sum(axis=0, where=np.isfinite(numbers)), *signs])
        if not check or len(cells) < 2:
            return
        (total, positive, negative), last = np.asarray(self.sums), cells.iloc[-1]
        # Among few cells, or cells of both signs, one may be the sum of the others by chance.
        adds_up = (positive > _FEWEST_SUMMANDS) & (negative == 0) & np.isclose(total, 2 * numbers[-1], 1e-5, 0)
        labels = [column for column, cell in enumerate(last) if isinstance(cell, str) and TOTAL.fullmatch(cell)]
        if adds_up.any() or any((cells.iloc[:, column] == last.iloc[column]).sum() == 1 for column in labels):
            advice = "pass --skip-footer 1 to drop it, or --skip-footer 0 to keep it"
            raise ValueError(f"row {last.name}, the last, looks like a row of totals: {advice}")


@np.errstate(all="ignore")
def refuse_subtotals(cells: pd.DataFrame, values: pd.DataFrame) -> None:
    """Raise a ValueError if the rows that share some word or cell are, in any column, sums or averages of other rows.

    Either each stands right after or before the rows that it sums up, or all are labelled as totals and together count
    the other rows. `cells` is a chunk as in the file, and `values` has its parsed columns.
    """
    numbers = values.select_dtypes(float)
    if not numbers.size:
        return
    amounts, texts = np.nan_to_num(numbers.to_numpy()), row_texts(cells.drop(columns=numbers.columns))
    is_labelled = np.asarray(pc.match_substring_regex(texts, TOTAL.pattern))
    # Subtotals begin or end a table, beside any grand total, and sums are also its largest rows.
    likely = np.array([is_labelled.argmax(), amounts.sum(axis=1).argmax(), -2, -1, 1, 0]) % len(amounts)
    for remedy, is_total in chain(_marked_alike(cells, texts, likely), [("delete them", is_labelled)]):
        sums_up = _sum_up_runs(amounts, is_total) | _sum_up_runs(amounts[::-1], is_total[::-1])
        if is_total.sum() > 1 and (is_labelled >= is_total).all():
            sums_up |= _count_others(amounts[is_labelled], amounts[~is_labelled])
        if sums_up.any():
            (first, second), name = cells.index[is_total][:2], numbers.columns[sums_up][0]
            problem = f"{is_total.sum():,} rows, such as {first} and {second}, look like subtotals of {name!r}"
            raise ValueError(f"{problem}: {remedy}, or pass --keep-totals")


def row_texts(cells: pd.DataFrame) -> pa.Array:
    """Return the text cells of each row as one text, with a line for each cell."""
    texts = [pa.array(as_strings(column).fillna("").array) for _, column in cells.items() if column.dtype.kind in "OU"]
    line_break = pa.scalar("\n", pa.large_string())
    return pc.binary_join_element_wise(pa.repeat(line_break, len(cells)), *texts, line_break)


def has_word(texts: pa.Array, *words: str) -> np.ndarray:
    """Return the mask of the `texts` that have any of the words, other than as a part of a longer word."""
    either = "|".join(map(re.escape, words))
    return np.asarray(pc.match_substring_regex(texts, rf"[^\pL\pN_](?:{either})(?:[^\pL\pN_]|$)"))


def _marked_alike(cells: pd.DataFrame, texts: pa.Array, rows: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the mask of the rows that share each word or cell of the given `rows`, after advice on dropping those."""
    words = (word for text in texts.take(rows).to_pylist() for word in re.findall(r"[^\W\d]+", text)[:_FIRST_MARKS])
    for word in dict.fromkeys(words):
        yield f"pass {flag('skip-word', word)} to drop them", has_word(texts, word)
    for _, column in cells.iloc[:, :_FIRST_MARKS].items():
        codes = as_strings(column).factorize()[0]
        yield from (("delete them", codes == code) for code in set(codes[rows]))


def _count_others(totals: np.ndarray, parts: np.ndarray) -> np.ndarray:
    """Return the mask of the columns in which the `totals` count all the `parts` once, or once for each level."""
    whole = parts.sum(axis=0)
    levels = totals.sum(axis=0) / np.where((whole > 0) & (parts >= 0).all(axis=0), whole, np.nan)
    return (1.5 * len(totals) <= len(parts)) & (np.abs(levels - levels.round().clip(1)) <= _ROUNDING * levels)


def _sum_up_runs(amounts: np.ndarray, is_total: np.ndarray) -> np.ndarray:
    """Return the mask of the columns in which most marked rows are the sum or the mean of the rows up to the next."""
    pieces = np.split(amounts, np.flatnonzero(is_total)[: _FIRST_SUBTOTALS + 1])[1 : _FIRST_SUBTOTALS + 1]
    runs = [(piece[0], piece[1:]) for piece in pieces if len(piece) > 2]
    figures = [(total, run.sum(0), run.mean(0), run.std(0) / np.sqrt(len(run))) for total, run in runs]
    totals, sums, means, errors = np.reshape(figures, (-1, 4, amounts.shape[1])).transpose(1, 2, 0)
    fits = (np.abs(totals - sums) <= _ROUNDING * np.abs(totals)) | (np.abs(totals - means) < _ROUNDED_MEAN * errors)
    found = fits.sum(axis=1) >= max(0.75 * len(runs), _FEWEST_SUBTOTALS)
    # Small counts may add up by chance, but seldom to several numbers that no other row has.
    for column in np.flatnonzero(found):
        found[column] = len(np.setdiff1d(totals[column, fits[column]], amounts[~is_total, column])) >= _FEWEST_SUBTOTALS
    return found

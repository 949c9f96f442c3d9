"""Rows that add up other rows. A report has them, and a fit must not take them for observations."""

import re

import numpy as np
import pandas as pd

from torch_clr.cli.reading.formats import as_text, flag

TOTAL = re.compile(r"(?i)^\s*(?:grand |sub-? ?)?(?:totals?|sum)\s*:?\s*$")
_FEWEST_SUMMANDS = 5
# A published total is often rounded, or includes a few cells that are suppressed.
_ROUNDING = 0.005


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


def refuse_subtotals(cells: pd.DataFrame, values: pd.DataFrame) -> None:
    """Raise a ValueError if several rows of a chunk add up other rows, in any column that has no negative number.

    Such rows are either labelled as totals, or each stands right after or before the rows that it adds up. `cells` is
    the chunk as in the file, and `values` has its parsed columns.
    """
    numbers = values.select_dtypes(float)
    labels = cells.loc[:, ~cells.columns.isin(numbers.columns)]
    is_labelled = rows_with(labels, TOTAL.pattern)
    for name, column in numbers.loc[:, ~(numbers < 0).any()].items():
        amounts = column.fillna(0).to_numpy()
        is_total = is_labelled & _add_up(amounts[is_labelled], amounts[~is_labelled])
        is_total = is_total | _sums_of_runs(amounts) | _sums_of_runs(amounts[::-1])[::-1]
        if is_total.sum() > 1:
            first, second = cells.index[is_total][:2]
            word = _marking_word(labels, is_total)
            remedy = f"pass {flag('skip-word', word)} to drop them" if word else "delete them"
            raise ValueError(
                f"{is_total.sum():,} rows, such as {first} and {second}, look like subtotals of {name!r}: {remedy}, "
                "or pass --keep-totals"
            )


def rows_with(cells: pd.DataFrame, pattern: str) -> np.ndarray:
    """Return the mask of the rows in which some cell has a match of the regular expression."""
    texts = (as_text(column) for _, column in cells.items() if column.dtype.kind in "OU")
    found = (text.str.contains(pattern, na=False) for text in texts)
    return np.any([np.zeros(len(cells), bool), *(each.to_numpy(bool) for each in found)], axis=0)


def whole_word(word: str) -> str:
    """Return the regular expression for a word that is not part of a longer one."""
    return rf"(?:^|\W){re.escape(word)}(?:\W|$)"


def _add_up(totals: np.ndarray, parts: np.ndarray) -> bool:
    """Return whether the `totals` count all the `parts` once, or once for each level of totals."""
    if not 0 < 1.5 * len(totals) <= len(parts) or not parts.any():
        return False
    levels = totals.sum() / parts.sum()
    return bool(abs(levels - max(round(levels), 1)) <= _ROUNDING * levels)


def _sums_of_runs(amounts: np.ndarray) -> np.ndarray:
    """Return the mask of the amounts that each add up all amounts since the previous such one.

    The mask is empty unless that pattern holds from the first amount into the last quarter.
    """
    is_sum, total, summands, largest = np.zeros(len(amounts), bool), 0.0, 0, amounts.max(initial=0)
    for place, amount in enumerate(amounts):
        if summands > 1 and abs(amount - total) <= _ROUNDING * total:
            is_sum[place], total, summands = True, 0.0, 0
        else:
            total, summands = total + amount, summands + (amount > 0)
        if total >= 2 * largest:
            break
    # Small counts may add up twice by chance. Periods that are numbered 1, 2, 3 always do, but to the same sum.
    is_evident = len(np.unique(amounts[is_sum])) > 2
    return is_sum & (is_evident and is_sum[3 * len(amounts) // 4 :].any())


def _marking_word(labels: pd.DataFrame, is_total: np.ndarray) -> str | None:
    """Return a word that all the rows of totals have and hardly any other row has, or None. A grand total may."""
    for word in re.findall(r"[^\W\d]+", " ".join(labels[is_total].iloc[0].dropna().astype(str))):
        has_word = rows_with(labels, whole_word(word))
        if has_word[is_total].all() and has_word[~is_total].sum() <= 1:
            return word
    return None

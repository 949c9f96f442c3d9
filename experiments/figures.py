"""One look for the experiments' figures."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

BLUE, ORANGE, GREEN, GREY = "#0072b2", "#d55e00", "#009e73", "#a0a0a0"


@contextmanager
def panels(path: str, count: int, width: float = 4.2, share_y: bool = False) -> Iterator[list[Axes]]:
    """Yield a row of axes, and then save the figure."""
    figure = Figure(figsize=(width * count, 3.4), layout="constrained")
    axes = list(figure.subplots(1, count, squeeze=False, sharey=share_y)[0])
    for ax in axes:
        ax.spines[["top", "right"]].set_visible(False)
    yield axes
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)

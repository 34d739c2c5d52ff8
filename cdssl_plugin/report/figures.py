"""Training curves, UMAP plots and the radar chart, as PNG files."""

import io
import math
from collections.abc import Mapping, Sequence

import matplotlib
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from cdssl_plugin.loss.presets import WEIGHTED_TERM_COLUMNS

History = Sequence[Mapping[str, float]]
"""The rows of one run's metrics.csv."""
Curves = Mapping[str, Sequence[History]]
"""For each method, the history of each seed."""

_DPI = 110
_FIGURE_WIDTH = 9.5  # inches, as are the other lengths
_LEGEND_ROW_HEIGHT = 0.22
_LEGEND_CHARACTERS_PER_ROW = 110
_MAX_PANEL_COLUMNS = 4
_CURVE_LABELS = {"knn_top1": "kNN top-1 (%)", "online_top1": "online probe (%)", "rankme": "RankMe"}
"""The metrics that can be plotted against time, in order of preference."""

_with_style = matplotlib.rc_context(
    {
        "text.parse_math": False,  # a method's name may contain dollar signs
        "figure.autolayout": False,
        "figure.constrained_layout.use": False,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.titley": 1.0,  # automatic placement would measure every tick label
        "axes.titlesize": 10,
        "font.size": 10,
        "legend.frameon": False,
    }
)


def _encode_png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=_DPI, pil_kwargs={"compress_level": 1})
    return buffer.getvalue()


def _count_legend_columns(names: Sequence[str]) -> int:
    entry_length = max(map(len, names)) + 8  # with the handle and the spacing
    return max(1, _LEGEND_CHARACTERS_PER_ROW // entry_length)


def _create_panels(
    panel_count: int, panel_height: float, names: Sequence[str]
) -> tuple[Figure, list[Axes]]:
    """Create a grid of panels below room for a legend of `names`.

    The margins are fixed, because a layout engine takes several times as long as drawing does.
    """
    row_count = math.ceil(panel_count / _MAX_PANEL_COLUMNS)
    top_margin = 0.4 + _LEGEND_ROW_HEIGHT * math.ceil(len(names) / _count_legend_columns(names))
    bottom_margin = 0.55
    height = top_margin + row_count * panel_height + bottom_margin
    figure = Figure(figsize=(_FIGURE_WIDTH, height), dpi=_DPI)
    grid = figure.add_gridspec(
        row_count,
        math.ceil(panel_count / row_count),
        left=0.085,
        right=0.98,
        bottom=bottom_margin / height,
        top=1 - top_margin / height,
        wspace=0.08 * panel_count / row_count,
        hspace=0.45,
    )
    panels = [figure.add_subplot(grid[index]) for index in range(panel_count)]
    for axes in panels:
        axes.grid(alpha=0.25)
    return figure, panels


def _add_legend(figure: Figure, lines: Mapping[str, Artist]) -> None:
    names = list(lines)
    figure.legend(
        list(lines.values()), names, loc="upper center", ncols=_count_legend_columns(names)
    )


def _stack_seeds(histories: Sequence[History], key: str, required_key: str) -> np.ndarray:
    """Return `key` from the last rows that have `required_key`, with shape (seeds, points)."""
    series = [[row[key] for row in history if required_key in row] for history in histories]
    point_count = min(map(len, series))
    return np.array([values[-point_count:] for values in series])


@_with_style
def plot_accuracy_curves(curves: Curves) -> bytes | None:
    """Plot a monitored metric against training time and epochs. Return None for one epoch."""
    last_rows = [histories[0][-1] for histories in curves.values()]
    if all(row["epoch"] == 1 for row in last_rows):
        return None
    metric = next(key for key in _CURVE_LABELS if all(key in row for row in last_rows))
    figure, panels = _create_panels(2, 2.6, list(curves))
    lines = {}
    x_labels = {"seconds": "training time (s)", "epoch": "epoch"}
    for axes, (x_key, x_label) in zip(panels, x_labels.items(), strict=True):
        for name, histories in curves.items():
            x = _stack_seeds(histories, x_key, metric).mean(axis=0)
            y = _stack_seeds(histories, metric, metric)
            (lines[name],) = axes.plot(x, y.mean(axis=0), marker="o", markersize=3)
            axes.fill_between(x, y.min(axis=0), y.max(axis=0), alpha=0.15, linewidth=0)
        axes.set_xlabel(x_label)
        axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5], integer=x_key == "epoch"))
        axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5]))
    panels[0].set_ylabel(_CURVE_LABELS[metric])
    _add_legend(figure, lines)
    return _encode_png(figure)


@_with_style
def plot_weighted_terms(curves: Curves) -> bytes | None:
    """Plot each weighted CDSSL term against epochs. Return None if no run has such curves."""
    first_rows = {name: runs[0][0] for name, runs in curves.items() if len(runs[0]) > 1}
    term_columns = {
        term: column
        for term, column in WEIGHTED_TERM_COLUMNS.items()
        if any(column in row for row in first_rows.values())
    }
    if not term_columns:
        return None
    figure, panels = _create_panels(len(term_columns), 1.7, list(curves))
    lines = {}
    for axes, (term, column) in zip(panels, term_columns.items(), strict=True):
        for index, (name, histories) in enumerate(curves.items()):
            if column in first_rows.get(name, ()):
                epochs = _stack_seeds(histories, "epoch", column).mean(axis=0)
                values = _stack_seeds(histories, column, column).mean(axis=0)
                (lines[name],) = axes.plot(epochs, values, ".-", markersize=2, color=f"C{index}")
        axes.set_title(term)
        axes.tick_params(labelsize=8)
        axes.xaxis.set_major_locator(MaxNLocator(3, steps=[1, 2, 5], integer=True))
        axes.yaxis.set_major_locator(MaxNLocator(3))
        # These axes have no labels, and placing them automatically measures every tick label.
        axes.xaxis.set_label_coords(0, 0)
        axes.yaxis.set_label_coords(0, 0)
    figure.supxlabel("epoch", fontsize=10)
    _add_legend(figure, lines)
    return _encode_png(figure)


@_with_style
def plot_umaps(points: Mapping[str, Sequence[Sequence[float]]]) -> bytes | None:
    """Plot each method's [x, y, label] `points` (Figure 3). Return None if there are none."""
    points = {name: rows for name, rows in points.items() if rows}
    if not points:
        return None
    row_count = math.ceil(len(points) / _MAX_PANEL_COLUMNS)
    column_count = math.ceil(len(points) / row_count)
    figure = Figure(figsize=(3.15 * column_count, 3.1 * row_count), layout="constrained")
    for index, (name, rows) in enumerate(points.items()):
        x, y, labels = np.array(rows).T
        axes = figure.add_subplot(row_count, column_count, index + 1)
        axes.scatter(x, y, c=labels % 10, cmap="tab10", vmin=0, vmax=9, s=3, linewidths=0)
        axes.set(title=name, xticks=[], yticks=[])
        axes.spines[:].set(visible=True, color="0.85")
    return _encode_png(figure)


@_with_style
def plot_radar(labels: Sequence[str], series: Mapping[str, Sequence[float]]) -> bytes:
    """Plot a radar chart (Figure 2). Each of `series` has a value in [0, 1] for each label."""
    figure = Figure(figsize=(5.6, 5.8), layout="constrained")
    axes = figure.add_subplot(projection="polar")
    angles = np.linspace(0, 2 * np.pi, len(labels) + 1)
    for name, values in series.items():
        closed_values = [*values, values[0]]
        axes.plot(angles, closed_values, marker="o", markersize=4, label=name)
        axes.fill(angles, closed_values, alpha=0.15)
    axes.set(ylim=(0, 1), yticklabels=[], xticks=angles[:-1], xticklabels=labels)
    axes.tick_params(pad=14)
    figure.legend(loc="outside lower center", ncols=2)
    return _encode_png(figure)

"""The pieces that figures share."""

import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import product
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator

from .style import colour, new_figure

GREY = "#666666"
LENGTH = "input length (tokens)"
TOKENS = "training tokens (millions)"
NULLS = {"tokens shuffled across texts": {"linestyle": "--"}, "experts picked at random": {"linestyle": ":"}}

_MOST_PANELS = 12
_MOST_TOKENS = 48  # in a map: the last so many
_NAMED_LAYERS = 6  # more get a colour bar
_PLAIN = "{x:g}"

Facets = tuple[Figure, list[tuple[Axes, Any, Any, pd.DataFrame]]]


def panels(
    rows: int, columns: int, *, height: float = 2.5, width: float | None = None, **options: Any
) -> tuple[Figure, np.ndarray]:
    """Returns a figure and its grid of axes. `height` is that of a row, and `width` that of the figure."""
    figure = new_figure(width or min(1.4 + 4.1 * columns, 9.6), 0.5 + height * rows)
    return figure, figure.subplots(rows, columns, squeeze=False, **options)


def row(count: int, **options: Any) -> tuple[Figure, list[Axes]]:
    """Returns a figure of `panels` that stand side by side."""
    figure, grid = panels(1, count, **options)
    return figure, list(grid[0])


def facets(table: pd.DataFrame, down: str, across: str, title: Callable[..., str], **options: Any) -> Facets:
    """Returns a panel for each two values of the columns `down` and `across`, which `title` gets by name."""
    keys = table[down].unique(), table[across].unique()
    figure, grid = panels(*map(len, keys), **options)
    cells = []
    for axes, (first, second) in zip(grid.flat, product(*keys), strict=True):
        axes.set_title(title(**{down: first, across: second}))
        cells.append((axes, first, second, table[(table[down] == first) & (table[across] == second)]))
    return figure, cells


def folded(label: str, width: int = 30) -> str:
    """Breaks a label into lines that fit beside a panel."""
    return textwrap.fill(label, width, max_lines=3, placeholder="…")


def log_ticks(axis: Axis, low: float, high: float) -> None:
    """Labels a log axis with plain numbers, and with enough of them on a short range."""
    decades = np.log10(high / low)
    axis.set_major_locator(
        MaxNLocator(4) if decades < 0.7 else LogLocator(subs=(1, 2, 5) if decades < 2.2 else (1,))
    )
    axis.set_major_formatter(_PLAIN)
    axis.set_minor_locator(NullLocator())


def length_axis(axes: Axes, lengths: pd.Series) -> None:
    """Labels the axis too, unless another panel lies below."""
    axes.set_xlabel(
        LENGTH if (place := axes.get_subplotspec()) and place.is_last_row() else axes.get_xlabel()
    )
    low, high = int(lengths.min()), int(lengths.max())
    axes.set_xscale("log")
    axes.set_xlim(low / 1.1, high * 1.1)
    ticks = [2**power for power in range(high.bit_length()) if 2**power >= low]
    axes.set_xticks(ticks if len(ticks) > 2 else sorted({low, high}))
    axes.xaxis.set_major_formatter(_PLAIN)
    axes.xaxis.set_minor_locator(NullLocator())


def log_y(cells: Sequence[Axes]) -> None:
    """Gives axes that share y a log scale, unless they have nothing positive to show."""
    if any((np.asarray(line.get_ydata(), float) > 0).any() for axes in cells for line in axes.lines):
        cells[0].set_yscale("log")
        log_ticks(cells[0].yaxis, *cells[0].get_ylim())


def layer_colours(layers: Sequence[int]) -> dict[int, Any]:
    if len(layers) <= _NAMED_LAYERS:
        return {layer: colour(place) for place, layer in enumerate(layers)}
    scale = _layer_scale(layers)
    return {layer: scale.to_rgba(np.array(layer)) for layer in layers}


def by_layer(rows: pd.DataFrame) -> Iterator[tuple[Any, pd.DataFrame]]:
    """Yields each layer's colour and rows."""
    for layer, shade in layer_colours(rows.layer.unique().tolist()).items():
        yield shade, rows[rows.layer == layer]


def layer_bands(axes: Axes, rows: pd.DataFrame, column: str, **style: Any) -> None:
    """Draws a column against length, with an interval band for each layer."""
    style = {"alpha": 0.2 if rows.layer.nunique() <= 3 else 0.08} | style
    for shade, line in by_layer(rows):
        interval_band(axes, line, "length", column, color=shade, **style)


def _layer_scale(layers: Sequence[int]) -> ScalarMappable:
    return ScalarMappable(Normalize(min(layers), max(layers)))


def legend(
    figure: Figure, styles: dict[str, dict[str, Any]], layers: Sequence[int] = (), *, columns: int = 4
) -> None:
    """Names line styles, and the layers' colours: one by one if they are few, else on a bar."""
    if len(layers) > _NAMED_LAYERS:
        bar = figure.colorbar(_layer_scale(layers), ax=figure.axes, label="layer", shrink=0.6, aspect=30)
        bar.locator = MaxNLocator(integer=True)
    else:
        styles = {
            f"layer {layer}": {"color": shade} for layer, shade in layer_colours(layers).items()
        } | styles
    if styles:
        grey: dict[str, Any] = {"color": GREY}
        handles = [Line2D([], [], **(grey | style)) for style in styles.values()]
        figure.legend(handles, list(styles), loc="outside upper center", ncols=min(len(styles), columns))


def band(
    axes: Axes, x: Any, y: Any, low: Any, high: Any, *, color: Any, alpha: float = 0.2, **style: Any
) -> None:
    axes.plot(x, y, color=color, **({"marker": "o", "markersize": 2.5 if len(x) <= 64 else 0} | style))
    if len(x) == 1:
        axes.vlines(x, low, high, color=color)
    else:
        axes.fill_between(x, low, high, color=color, alpha=alpha, linewidth=0)


def interval_band(axes: Axes, rows: pd.DataFrame, x: str, y: str, **style: Any) -> None:
    """Draws the column `y` against `x`, in a band from `ci_low` to `ci_high`."""
    band(axes, rows[x], rows[y], rows.ci_low, rows.ci_high, **style)


def heat_map(
    axes: Axes,
    table: pd.DataFrame,
    label: str,
    *,
    log: bool = True,
    limits: tuple[float, float] | None = None,
    palette: str | None = None,
) -> None:
    """Draws the table as a heat map with a colour bar. What is empty is grey."""
    values = table.to_numpy(float)
    values = np.where(values > 0, values, np.nan) if log else values
    colours = matplotlib.colormaps[palette or matplotlib.rcParams["image.cmap"]].with_extremes(bad="#dddddd")
    if np.isnan(values).all():
        axes.imshow(values, cmap=colours, aspect="auto", vmin=0, vmax=1)
    else:
        low, high = limits or (np.nanmin(values), np.nanmax(values))
        norm = LogNorm(low / 1.01, high * 1.01) if log else Normalize(low, high)
        image = axes.imshow(values, cmap=colours, norm=norm, aspect="auto", interpolation="nearest")
        bar = axes.figure.colorbar(image, ax=axes, label=folded(label, 26), aspect=12)
        if log:
            log_ticks(bar.ax.yaxis, low, high)
    label_cells(axes, table)


def signed_map(axes: Axes, table: pd.DataFrame, label: str) -> None:
    """Draws a `heat_map` that is red above 0 and blue below it."""
    reach = np.abs(np.nan_to_num(table.to_numpy(float))).max() or 1
    heat_map(axes, table, label, log=False, limits=(-reach, reach), palette="RdBu_r")


def token_map(
    table: pd.DataFrame, tokens: pd.Series, label: str, ylabel: str, *, signed: bool = True, cell: float = 0.3
) -> Figure:
    """Draws a table whose columns are positions, each `cell` inches wide and labelled with its token."""
    table = table.iloc[:, -_MOST_TOKENS:]
    rows, columns = table.shape
    size = (min(max(2.5 + cell * columns, 5.5), 9.6), min(max(1.8 + 0.16 * rows, 3.4), 7.5))
    axes = (figure := new_figure(*size)).subplots()
    if signed:
        signed_map(axes, table, label)
    else:
        heat_map(axes, table, label, log=False)
    names = [f"{' '.join(str(tokens[at]).split())[:24] or '␣'}  {at}" for at in table.columns]
    axes.set_xticks(range(columns), names, rotation=90, fontsize="small")
    if rows <= 36:
        axes.set_yticks(range(rows), list(map(str, table.index)), fontsize="small")
    axes.set(xlabel="token and position", ylabel=ylabel)
    return figure


def label_cells(axes: Axes, table: pd.DataFrame) -> None:
    """Labels the rows and columns of a table that is drawn as an image."""
    axes.grid(False)  # a style's grid would run through the cells
    inches = axes.bbox.width / axes.figure.dpi
    across = int(inches / (0.1 + 0.08 * max(len(str(name)) for name in table.columns)))
    for axis, names, most in (
        (axes.xaxis, table.columns, np.clip(across, 2, 16)),
        (axes.yaxis, table.index, 12),
    ):
        step = -(-len(names) // most)
        axis.set_ticks(range(0, len(names), step), [str(name) for name in names[::step]])


def wrapped(count: int, columns: int, xlabel: str, ylabel: str, **options: Any) -> tuple[Figure, list[Axes]]:
    """Returns `count` panels in rows of at most `columns`, labelled along the outer edges."""
    columns = min(count, columns)
    figure, grid = panels(-(-count // columns), columns, height=2.3, **options)
    for spare in grid.flat[count:]:
        spare.remove()
    cells = list(grid.flat[:count])
    for axes in cells[-columns:]:
        axes.set_xlabel(xlabel)
    for axes in cells[::columns]:
        axes.set_ylabel(folded(ylabel))
    return figure, cells


def series_style(place: int) -> dict[str, Any]:
    """Returns a colour and a marker, so that colour alone never tells two series apart."""
    return {"color": colour(place), "marker": "os^DvPX"[place % 7]}


def points(
    axes: Axes, at: Any, value: Any, low: Any, high: Any, *, across: bool = False, **style: Any
) -> None:
    """Draws values with their intervals, upright or lying `across`."""
    axes.plot(*((value, at) if across else (at, value)), linestyle="", markersize=4, **style)
    (axes.hlines if across else axes.vlines)(at, low, high, color=style["color"], linewidth=1.2)


SINGLE_VALUE: dict[str, Any] = {"color": GREY, "marker": "|", "markersize": 9, "linestyle": "", "alpha": 0.6}


def single_values(axes: Axes, place: float, values: pd.Series) -> None:
    """Draws the values behind a mean as ticks on its line. Dots above it would look like stars for a p."""
    axes.plot(values, np.full(len(values), place), zorder=1, **SINGLE_VALUE)


def interval_points(axes: Axes, at: Any, rows: pd.DataFrame, column: str, **style: Any) -> None:
    """Draws `points` for a column, with intervals from `ci_low` to `ci_high`."""
    points(axes, at, rows[column], rows.ci_low, rows.ci_high, **style)


def against_exact(
    axes: Axes, why: pd.Series, exact: pd.Series, estimates: pd.Series
) -> dict[str, dict[str, Any]]:
    """Draws estimates that were checked as `largest` or as `random`, and returns the styles of the two."""
    styles: dict[str, dict[str, Any]] = {
        name: series_style(at) | {"linestyle": ""} for at, name in enumerate(("largest", "random"))
    }
    for name, style in styles.items():
        axes.plot(exact[why == name], estimates[why == name], markersize=3.5, **style)
    axes.axline((0, 0), slope=1, color=GREY, linewidth=0.7, zorder=0)
    return styles


def zero_line(axes: Axes, *, across: bool = False) -> None:
    (axes.axvline if across else axes.axhline)(0, color=GREY, linewidth=0.7, zorder=0)


def whole_ticks(axis: Axis) -> None:
    axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))


def layer_axis(axes: Axes, ylabel: str) -> None:
    """Finishes a panel of a signed number against the layer."""
    zero_line(axes)
    whole_ticks(axes.xaxis)
    axes.set(xlabel="layer", ylabel=ylabel)


def against_nulls(axes: Axes, by_length: pd.DataFrame, **style: Any) -> None:
    """Draws a routing measure's `mean`, with its `shuffled` and `uniform` nulls."""
    axes.plot(by_length.index, by_length["mean"], **style)
    for column, null in zip(("shuffled", "uniform"), NULLS.values(), strict=True):
        axes.plot(by_length.index, by_length[column], null["linestyle"], color=style["color"], linewidth=1)


def step_axis(axes: Axes, steps: pd.Series) -> None:
    """Checkpoints that double in step, as Pythia's do, get a log scale that still shows step 0."""
    positive = steps[steps > 0]
    if len(positive) and positive.max() > 100 * positive.min() and positive.median() < positive.max() / 4:
        axes.set_xscale("symlog", linthresh=positive.min(), linscale=0.3)
        axes.xaxis.set_major_formatter(_PLAIN)
    axes.set_xlabel("training step")


def step_panels(labels: Sequence[str], steps: pd.Series) -> tuple[Figure, list[Axes]]:
    """Returns a panel with each of the titles `labels`, for up to 12 numbers against the training step."""
    figure, cells = wrapped(min(len(labels), _MOST_PANELS), 2, "", "")
    for axes, text in zip(cells, labels, strict=False):
        axes.set_title(folded(text, 55), fontsize="medium")
        step_axis(axes, steps)
    return figure, cells


def by_step(table: pd.DataFrame, labels: Mapping[str, str]) -> Figure:
    """Draws each of the columns in `labels` against the column `step`."""
    figure, cells = step_panels(list(labels.values()), table.step)
    for axes, name in zip(cells, labels, strict=False):
        rows = table.dropna(subset=name)
        axes.plot(rows.step, rows[name], marker=".", color=colour(0))
    return figure

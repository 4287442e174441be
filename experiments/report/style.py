"""How figures get their look: headwise's own in a report, and the user's rcParams in `Result.figures`."""

import io
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib
import matplotlib.rcsetup
from matplotlib.figure import Figure

# Okabe and Ito's palette and then four of Tol's, which readers with colour blindness can tell apart.
_COLOURS = "#0072B2 #D55E00 #009E73 #CC79A7 #E69F00 #56B4E9 #882255 #999933 #332288 #44AA99"
_FONT_SIZE = 9  # that for which the sizes of figures are given

REPORT_STYLE = {
    "axes.prop_cycle": matplotlib.rcsetup.cycler(color=_COLOURS.split()),
    "image.cmap": "viridis",
    "figure.constrained_layout.h_pad": 0.07,
    "figure.constrained_layout.w_pad": 0.07,
    "figure.autolayout": False,
    "figure.constrained_layout.use": False,
    "font.size": _FONT_SIZE,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "lines.linewidth": 1.5,
    "savefig.dpi": 150,
    "pdf.fonttype": 42,  # journals refuse Type 3 fonts
}
# In any style, a user's $x$ stays text.
_PLAIN_TEXT = {"text.parse_math": False, "text.usetex": False, "axes.formatter.use_mathtext": False}


@contextmanager
def drawing(style: dict[str, Any]) -> Iterator[None]:
    """Figures that are made or saved inside take `style`, and otherwise the present rcParams."""
    with matplotlib.rc_context(style | _PLAIN_TEXT), warnings.catch_warnings():  # pyright: ignore[reportArgumentType]
        # A label in a script that the font lacks shows as boxes; the tables hold the text itself.
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not support")
        yield


def png(figure: Figure) -> bytes:
    stream = io.BytesIO()
    figure.savefig(stream, format="png")
    return stream.getvalue()


def svg(figure: Figure) -> str:
    """Returns an element for a page, whose labels stay text."""
    with drawing({"svg.fonttype": "none", "svg.hashsalt": "headwise"}):
        figure.savefig(
            stream := io.StringIO(),
            format="svg",
            metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")),
        )
    # Its one rule of style would hold for the whole page.
    return re.sub(r"(?s)^.*?(?=<svg)|<style.*?</style>", "", stream.getvalue())


class _ShownFigure(Figure):
    """A notebook shows a plain figure as a picture only once pyplot has made one."""

    def _repr_png_(self) -> bytes:
        with drawing({}):
            return png(self)


def new_figure(width: float, height: float) -> Figure:
    """The size is in inches. It grows with a larger font, so that labels keep their room."""
    scale = max(matplotlib.rcParams["font.size"] / _FONT_SIZE, 1)
    return _ShownFigure(figsize=(scale * width, scale * height), layout="constrained")


def colour(place: int) -> Any:
    """Returns the colour of a series, from the style's cycle."""
    colours = matplotlib.rcParams["axes.prop_cycle"].by_key().get("color", [ink()])
    return colours[place % len(colours)]


def ink() -> Any:
    """Returns the colour of text: black, unless the style is dark."""
    return matplotlib.rcParams["text.color"]

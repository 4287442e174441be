"""The figures of a circuit's report: its wiring by layer, the faithfulness curve, and the checks."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import PathPatch
from matplotlib.path import Path

from ....metrics.causal.circuits.graph import Circuit, EdgeReceiver, Graph
from ...report import plots
from ...report.style import colour, ink, new_figure

MOST_DRAWN = 500  # edges
_WIDTH, _ROW = 9.6, 0.4  # in inches: of the figure, and between rows
_KINDS = {
    "q": "queries",
    "k": "keys",
    "v": "values",
    "kv": "keys and values",
    "gate": "a gate",
    "router": "a router",
}
_PORTS = {"q": -0.13, "v": 0.13, "gate": 0.2}  # where on a node an edge ends, in inches from its middle
_OTHER = "an FFN, an expert or the logits"


class Node(NamedTuple):
    name: str
    layer: int
    row: float  # within the layer
    across: float  # where it would stand, from 0 to 1, if it had no neighbours


class Edge(NamedTuple):
    start: Node
    end: Node
    receiver: str  # its name; empty for the tie from a shared receiver to a node that it serves
    kind: str
    score: float


def drawn_edges(graph: Graph, circuit: Circuit, scores: np.ndarray) -> list[Edge]:
    """Returns the circuit's largest edges, in falling order, and then the ties of their shared receivers."""
    nodes = []
    for layer, sublayer in dict.fromkeys(each[1:] for each in graph.senders):
        names = [each.name for each in graph.senders if each[1:] == (layer, sublayer)]
        alone = 0.5 if layer < 0 else 0.0
        places = np.linspace(0.12, 1, len(names)) if names[1:] else [alone]
        nodes += [Node(name, layer, sublayer, at) for name, at in zip(names, places, strict=True)]

    def node_of(receiver: EdgeReceiver) -> Node:
        if len(receiver.serves) == 1:
            return nodes[receiver.serves[0]]
        across = np.mean([nodes[each].across for each in receiver.serves] or 0.5).item()
        return Node(receiver.name.partition("<")[0], receiver.layer, receiver.sublayer - 0.5, across)

    kept = np.flatnonzero(circuit)
    kept = kept[np.argsort(-np.abs(scores[kept]), kind="stable")[:MOST_DRAWN]]
    senders, receivers = graph.ends[0, kept].tolist(), [graph.receivers[at] for at in graph.ends[1, kept]]
    edges = [
        Edge(nodes[sender], node_of(receiver), receiver.name, receiver.kind, score)
        for sender, receiver, score in zip(senders, receivers, scores[kept].tolist(), strict=True)
    ]
    ties = [
        Edge(node_of(receiver), nodes[served], "", "", 0)
        for receiver in receivers
        for served in receiver.serves
        if receiver.serves[1:] and served in senders
    ]
    return edges + list(dict.fromkeys(ties))


def _places(nodes: set[Node]) -> dict[Node, tuple[float, float]]:
    """Returns inches. A head stands above those of its number, unless a neighbour pushes it aside."""
    places, room = {}, _WIDTH - 2.4
    for height, row in enumerate(sorted({node[1:3] for node in nodes})):
        members = sorted(
            (node for node in nodes if node[1:3] == row), key=lambda node: (node.across, node.name)
        )
        step = min(0.15 + 0.06 * max(len(node.name) for node in members), room / len(members))
        taken = step * np.arange(len(members))
        across = np.maximum.accumulate([room * node.across for node in members] - taken).clip(
            max=room - taken[-1]
        )
        places |= {node: (x, _ROW * height) for node, x in zip(members, across + taken, strict=True)}
    return places


def _edge_colour(kind: str) -> Any:
    return colour(list(_KINDS).index(kind)) if kind in _KINDS else plots.GREY


def wiring(edges: list[Edge]) -> Figure:
    """In the figure's SVG, an edge's id is `edge-` and its place, and a node's is `node-` and its name."""
    places = _places({node for edge in edges for node in edge[:2]})
    top, largest = max(y for _, y in places.values()), max(abs(edge.score) for edge in edges) or 1
    axes = (figure := new_figure(_WIDTH, top + 1.3)).subplots()
    for number, edge in reversed(list(enumerate(edges))):
        (x0, y0), (x1, y1) = places[edge.start], places[edge.end]
        x1, y0, y1 = x1 + _PORTS.get(edge.kind, 0), y0 + 0.07, y1 - 0.07
        # An edge that would run straight up bends aside, and passes no node in between.
        bend = -0.45 * np.sqrt(max(y1 - y0 - _ROW, 0)) * np.exp(-2 * abs(x1 - x0))
        points = [(x0, y0), (x0 + bend, y0 + 0.3 * (y1 - y0)), (x1 + bend, y1 - 0.3 * (y1 - y0)), (x1, y1)]
        weight = np.sqrt(abs(edge.score) / largest)
        style = {
            "color": _edge_colour(edge.kind),
            "linewidth": 0.4 + 3.6 * weight,
            "alpha": 0.4 + 0.5 * weight,
        }
        style["linestyle"] = (0, (3, 1.5)) if edge.score < 0 else "-"
        style = style if edge.receiver else {"color": ink(), "linewidth": 0.9, "linestyle": ":"}
        path = Path(points, [Path.MOVETO, *[Path.CURVE4] * 3])
        axes.add_artist(PathPatch(path, fill=False, gid=f"edge-{number}", in_layout=False, **style))
    for node, place in places.items():
        shape = "square" if node.name.startswith("m") else "round"
        box = {
            "boxstyle": f"{shape},pad=0.25",
            "facecolor": figure.get_facecolor(),
            "edgecolor": ink(),
            "linewidth": 0.6,
        }
        axes.text(
            *place, node.name, ha="center", va="center", fontsize="small", bbox=box, gid=f"node-{node.name}"
        )
    _label_layers(axes, places)
    axes.set(xlim=(-1.3, _WIDTH - 1.9), ylim=(-0.25, top + 0.25))
    kinds = dict.fromkeys(edge.kind for edge in edges)
    styles: dict[str, dict[str, Any]] = {
        f"into {words}": {"color": _edge_colour(kind)} for kind, words in _KINDS.items() if kind in kinds
    }
    styles |= {f"into {_OTHER}": {}, "a negative score": {"linestyle": "--"}}
    plots.legend(
        figure, styles | ({"shared by": {"color": ink(), "linestyle": ":"}} if "" in kinds else {}), columns=5
    )
    return figure


def _label_layers(axes: Axes, places: dict[Node, tuple[float, float]]) -> None:
    """Every other layer has a band behind it."""
    inner = [(node.layer, y) for node, (_, y) in places.items() if node.name not in ("input", "logits")]
    spans = pd.DataFrame(inner, columns=["layer", "y"]).groupby("layer").y.agg(["min", "max"])
    for low, high in spans.to_numpy()[::2]:
        axes.axhspan(low - _ROW / 2, high + _ROW / 2, color=plots.GREY, alpha=0.07, linewidth=0, zorder=0)
    axes.set_yticks(spans.mean(axis=1), list(map(str, spans.index)))
    axes.set(xticks=[], ylabel="layer")
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)


def curve(rows: pd.DataFrame, target: float) -> Figure:
    figure, (axes,) = plots.row(1, height=3)
    rows, styles = rows[rows.edges > 0], {"the largest scores": plots.series_style(0)}
    plots.interval_band(axes, rows, "edges", "faithfulness", color=colour(0))
    if "random_edges" in rows:
        styles["random edges"] = style = plots.series_style(1)
        plots.band(
            axes, rows.random_edges, rows.random_faithfulness, rows.random_low, rows.random_high, **style
        )
    axes.axhline(target, color=plots.GREY, linestyle="--", linewidth=0.8)
    plots.zero_line(axes)
    axes.set(xscale="log", xlabel="edges in the circuit", ylabel="faithfulness")
    plots.log_ticks(axes.xaxis, *axes.get_xlim())
    plots.legend(figure, styles | {"the target": {"linestyle": "--"}})
    return figure


def checks(rows: pd.DataFrame, unit: str) -> Figure:
    figure, (axes,) = plots.row(1, height=2.8)
    plots.legend(figure, plots.against_exact(axes, rows.checked, rows.exact, rows.score))
    axes.set(xlabel=f"exact effect ({unit})", ylabel=f"score ({unit})")
    return figure

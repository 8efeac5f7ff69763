"""An explanation of a change as a figure."""

from collections.abc import Sequence
from itertools import chain, islice
from typing import TYPE_CHECKING, Any

import matplotlib.pyplot as plt
import networkx as nx
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from torch import Tensor

from pyg_bound.explain.change.display import effect_name, headline, listed

if TYPE_CHECKING:
    from pyg_bound.explain.change.explanation import ChangeExplanation

MAX_NODES = 60
_STYLES = {"added": ("tab:blue", "-"), "removed": ("tab:red", "--"), "altered": ("tab:orange", "-.")}


def draw(result: "ChangeExplanation", labels: Sequence[Any] | None, pos: Tensor | None) -> Figure:
    size = result.num_nodes
    if labels is not None and len(labels) != size:
        raise ValueError(f"labels has {len(labels)} entries for {size} nodes")
    if pos is not None and tuple(pos.shape) != (size, 2):
        raise ValueError(f"pos must have the shape [{size}, 2], not {list(pos.shape)}")
    names = range(size) if labels is None else labels.tolist() if isinstance(labels, Tensor) else list(labels)
    figure = plt.figure(figsize=(10, 5), layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=[2, 1])
    _draw_graph(left, result, names, pos)
    rows = listed(result, names)
    colours = [_STYLES.get(name.split()[0], ("0.4",))[0] for name, _, _ in rows]
    right.barh(
        range(len(rows)),
        [effect for _, effect, _ in rows],
        color=[(colour, 1.0 if row[2] else 0.35) for colour, row in zip(colours, rows, strict=True)] or None,
    )
    right.set_yticks(range(len(rows)), [name for name, _, _ in rows], parse_math=False)
    right.locator_params(axis="x", nbins=5)
    right.axvline(0, color="black", linewidth=0.8)
    right.set(xlabel=effect_name(result), ylim=(max(len(rows), 4) - 0.5, -0.5))
    figure.suptitle(headline(result))
    return figure


def _draw_graph(axes: Axes, result: "ChangeExplanation", names: Sequence[Any], pos: Tensor | None) -> None:
    changed, unchanged = result.edges.T.tolist(), result.unchanged_edges.T.tolist()
    graph = nx.empty_graph(result.num_nodes)
    graph.add_edges_from(changed + unchanged)
    if len(graph) > MAX_NODES:
        centres = [*([] if result.node is None else [result.node]), *result.selected_edges.T.flatten().tolist()] or [0]
        nearest = dict.fromkeys(chain(centres, islice(chain.from_iterable(nx.bfs_layers(graph, centres)), MAX_NODES)))
        graph = graph.subgraph(islice(nearest, MAX_NODES)).copy()
        axes.set_title(f"The {len(graph)} nearest of {result.num_nodes:,} nodes", fontsize=9)
    places = _layout(graph) if pos is None else {node: pos[node].tolist() for node in graph}
    arrows = nx.DiGraph(graph) if result.directed else graph

    def draw_edges(edges: list[list[int]], **style: Any) -> None:
        shown = [tuple(edge) for edge in edges if all(end in graph for end in edge)]
        bend = {"connectionstyle": "arc3,rad=0.08"} if result.directed else {}
        nx.draw_networkx_edges(arrows, places, shown, ax=axes, node_size=220, **style, **bend)

    draw_edges(unchanged, edge_color="0.75")
    chosen, kinds, legend = set(result.selection.index.tolist()), result.kinds, []
    for kind, (colour, line) in _STYLES.items():
        for selected, width in ((False, 1.2), (True, 3.5)):
            edges = [edge for row, edge in enumerate(changed) if kinds[row] == kind and (row in chosen) == selected]
            if edges:
                draw_edges(edges, edge_color=colour, style=line, width=width)
                legend.append(Line2D([], [], color=colour, ls=line, lw=width, label=kind + ", selected" * selected))
    fills = ["gold" if node == result.node else "white" for node in graph]
    nx.draw_networkx_nodes(graph, places, ax=axes, node_size=220, node_color=fills, edgecolors="0.4")
    for node in graph:
        x, y = places[node]
        axes.text(x, y, str(names[node]), ha="center", va="center", fontsize=7, parse_math=False)
    axes.legend(handles=legend, loc="upper center", bbox_to_anchor=(0.5, 0), ncols=4, frameon=False, fontsize=8)
    axes.set_axis_off()


def _layout(graph: nx.Graph) -> dict[int, Any]:
    """Separate components would otherwise be placed so far apart that each shrinks to a point."""
    lengths = dict(nx.shortest_path_length(graph))
    apart = 1 + max(max(row.values()) for row in lengths.values())
    return nx.kamada_kawai_layout(graph, {a: {b: lengths[a].get(b, apart) for b in graph} for a in graph})

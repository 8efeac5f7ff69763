"""A tiny dataset in the TU format."""

import random


def write_tu(root, name="TOY", count=40, labels=True):
    """Paths whose class is their most common node label."""
    generator, raw = random.Random(0), root / name / "raw"
    raw.mkdir(parents=True)
    files = {"A": [], "graph_indicator": [], "graph_labels": [], **({"node_labels": []} if labels else {})}
    for graph in range(count):
        first, size = len(files["graph_indicator"]) + 1, generator.randint(4, 7)
        files["graph_indicator"] += [graph + 1] * size
        files["graph_labels"].append(2 * (graph % 2) - 1)
        files["A"] += [f"{a}, {b}" for i in range(first, first + size - 1) for a, b in ((i, i + 1), (i + 1, i))]
        files.get("node_labels", []).extend([2, *[graph % 2] * (size - 1)])
    for part, lines in files.items():
        (raw / f"{name}_{part}.txt").write_text("".join(f"{line}\n" for line in lines))
    return raw

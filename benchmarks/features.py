"""Tightness and speed under the feature threat on Mutagenicity, for shallow and deep plainly trained models."""

from benchmarks.common import batches, evaluate, forward_seconds, measure, options, print_table, trained
from pyg_bound import BoundHook, Threat


def main() -> None:
    root = options(__doc__).data_root
    model, train, test = trained("Mutagenicity", root)
    threat, test_batches = Threat(eps=0.02), batches(test)
    print(f"The GCN's forward pass takes {1e3 * forward_seconds(model, test_batches) / len(test):.4f} ms a graph.\n")
    rows = [
        {"model": "GCN, fast", "eps": "0.02", **measure(model, test_batches, threat, 9, attacks=[], effort="fast")},
        {"model": "GCN", "eps": "0.02", **measure(model, test_batches, threat, 3)},
    ]
    for layer, name in (("gin", "GIN"), ("sage", "GraphSAGE"), ("gat", "GAT")):
        deep = trained("Mutagenicity", root, layer, depth=3, pool="sum")[0]
        rows.append({"model": name, "eps": "0.002", **measure(deep, test_batches, Threat(eps=0.002))})
    print_table(rows)
    bounds = evaluate(BoundHook(model, threat), batches(train)).bounds
    spectral = bounds["spectral"].raw
    print_table(
        [{"bound": name, "raw": each.raw, "times spectral": each.raw / spectral} for name, each in bounds.items()]
    )


if __name__ == "__main__":
    main()

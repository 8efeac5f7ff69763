from torch_geometric.explain import DummyExplainer, Explainer, fidelity

from pyg_bound.explain import saliency
from tests.support.graphs import build, random_graph


def test_pygs_metrics_take_our_explanations():
    model, config = build("gcn"), {"mode": "multiclass_classification", "task_level": "graph", "return_type": "raw"}
    explainer = Explainer(model, DummyExplainer(), "model", config, edge_mask_type="object")
    explanation = saliency(model, random_graph(6, 4))
    explanation.edge_mask = explanation.edge_mask * 0 + 1
    assert fidelity(explainer, explanation)[1] == 0

"""Training for explanations whose top k stays in place (*Training for Stable Explanation for Free*, NeurIPS 2024)."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch_geometric.data import Data

from pyg_bound.defenses.base import Defense, register_defense
from pyg_bound.defenses.losses import Loss
from pyg_bound.explain.ranking.arguments import require_counts, require_items, require_sizes
from pyg_bound.explain.ranking.derivatives import twice_differentiable
from pyg_bound.explain.ranking.items import Items, saliency_of
from pyg_bound.explain.ranking.top import TopK
from pyg_bound.lowering.snapshot import all_tensors
from pyg_bound.models import GraphClassifier
from pyg_bound.program.graphs import Graphs
from pyg_bound.threat import Threat

#: The step of the finite difference.
KAPPA = 1e-3
#: Keeps rescaling from blowing up a term that is only rounding.
_NEGLIGIBLE = 1e-6


@contextmanager
def batch_statistics(model: nn.Module) -> Iterator[dict[str, Tensor]]:
    """Collects what each BatchNorm in training divides by and subtracts, under its running statistics' paths."""
    found: dict[str, Tensor] = {}

    def note(path: str, layer: nn.Module, inputs: tuple[Tensor]) -> None:
        found[f"{path}.running_var"], found[f"{path}.running_mean"] = torch.var_mean(inputs[0], 0, correction=0)

    with ExitStack() as hooks:
        for path, layer in model.named_modules():
            if isinstance(layer, nn.BatchNorm1d) and layer.training:
                hooks.enter_context(layer.register_forward_pre_hook(partial(note, path)))
        yield found


class R2ETLoss(Loss):
    """Cross-entropy, less ``gap`` times the lead of the top ``k`` saliencies, plus ``hessian`` times their curvature.

    Args:
        over: Whether ``"edges"`` or ``"nodes"`` are ranked.
        pairs: Count only this many items on each side of rank k in the gap, which is the "mm" variant.
        rescale: Divide each term by its own size and multiply it by the cross-entropy plus 1, both detached.
    """

    def __init__(
        self,
        model: nn.Module,
        k: int = 4,
        over: str = "edges",
        gap: float = 0.1,
        hessian: float = 0.1,
        pairs: int | None = None,
        rescale: bool = True,
    ) -> None:
        super().__init__(model)
        require_items(over)
        require_counts(1, k=k, pairs=1 if pairs is None else pairs)
        require_sizes(gap=gap, hessian=hessian)
        self.k, self.over, self.gap, self.hessian, self.pairs, self.rescale = k, over, gap, hessian, pairs, rescale

    def __call__(self, batch: Data, strength: float = 1.0) -> Tensor:
        # Even a validation loss takes gradients, which tensors made under inference mode cannot give.
        training = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(training):
            return super().__call__(batch, strength)

    def terms(self, graphs: Graphs, statistics: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        """The gap and the curvature of each graph that has more than k items, in eval mode."""
        program, tensors = self.live.program(graphs), {**all_tensors(self.live.model), **statistics}
        # Half precision cannot hold a step of κ.
        program = program.reading(tensors, torch.promote_types(program.dtype, torch.float32))
        items = Items.of(graphs, self.over, twice_differentiable(program, self.over).logits, program.dtype)
        gradient = items.gradient(items.clean, differentiable=torch.is_grad_enabled())[1]
        saliency = saliency_of(gradient)
        top = TopK.of(saliency, items.layout, self.k)
        gap = top.gap(saliency, None if self.pairs is None else top.depth(saliency) < self.pairs)
        curvature = items.curvature(gradient, KAPPA) if self.hessian else torch.zeros_like(gap)
        return gap[top.ranked], curvature[top.ranked]

    def on(self, graphs: Graphs, strength: float) -> Tensor:
        # The first call copies the model, and must not copy the hooks.
        self.live.replica(graphs)
        with batch_statistics(self.live.model) as statistics:
            loss = super().on(graphs, strength)
        if not strength or not (self.gap or self.hessian):
            return loss
        with torch.autocast(graphs.device.type, enabled=False):
            terms = torch.stack(self.terms(graphs, statistics))
        means = terms.sum(1) / max(1, terms.size(1))
        if self.rescale:
            means = means * (loss.detach() + 1) / (means.detach().abs() + _NEGLIGIBLE)
        return loss + strength * (self.hessian * means[1] - self.gap * means[0])


@register_defense
@dataclass
class R2ET(Defense):
    """Training on :class:`R2ETLoss`, by default of a GCN with softplus. It defends explanations, not predictions."""

    name = "r2et"
    ignores_threat = True
    anneal: bool = True
    k: int = 4
    over: str = "edges"
    gap: float = 0.1
    hessian: float = 0.1
    pairs: int | None = None
    rescale: bool = True

    def architecture(self, graphs: Graphs, classes: int, threat: Threat) -> nn.Module:
        return GraphClassifier(graphs.features.size(1), classes, activation=nn.Softplus())

    def loss(self, model: nn.Module, threat: Threat, num_graphs: int) -> Loss:
        return R2ETLoss(model, self.k, self.over, self.gap, self.hessian, self.pairs, self.rescale)

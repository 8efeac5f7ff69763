"""Training for explanations whose top k stays in place (*Training for Stable Explanation for Free*, NeurIPS 2024)."""

from contextlib import ExitStack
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
from pyg_bound.modes import own_modes
from pyg_bound.program.graphs import Graphs
from pyg_bound.threat import Threat

#: The step of the finite difference.
KAPPA = 1e-3
#: Keeps rescaling from blowing up a term that is only rounding.
_NEGLIGIBLE = 1e-6


def _require_settings(k: int, over: str, gap: float, hessian: float, pairs: int | None) -> None:
    require_items(over)
    require_counts(1, k=k, pairs=1 if pairs is None else pairs)
    require_sizes(gap=gap, hessian=hessian)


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
        _require_settings(k, over, gap, hessian, pairs)
        self.k, self.over, self.gap, self.hessian, self.pairs, self.rescale = k, over, gap, hessian, pairs, rescale

    def __call__(self, batch: Data, strength: float = 1.0) -> Tensor:
        # Even a validation loss takes gradients, which tensors made under inference mode cannot give.
        training = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(training):
            return super().__call__(batch, strength)

    def forward(self, graphs: Graphs, strength: float) -> tuple[Tensor, Items]:
        """The cross-entropy, and the margin without dropout and with this pass's batch statistics.

        Those are frozen with respect to the items, but follow the weights. With the running statistics in their
        place, the terms would pull on the scale of weights that BatchNorm then undoes.
        """
        model, program = self.live.model, twice_differentiable(self.live.program(graphs), self.over)
        tensors = all_tensors(model)

        def note(path: str, layer: nn.Module, inputs: tuple[Tensor]) -> None:
            variance, mean = f"{path}.running_var", f"{path}.running_mean"
            tensors[variance], tensors[mean] = torch.var_mean(inputs[0].to(tensors[mean]), 0, correction=0)

        with ExitStack() as hooks:
            for path, layer in model.named_modules():
                if isinstance(layer, nn.BatchNorm1d) and layer.training and layer.track_running_stats:
                    hooks.enter_context(layer.register_forward_pre_hook(partial(note, path)))
            loss = super().on(graphs, strength)
        # Half precision cannot hold a step of κ.
        program = program.reading(tensors, torch.promote_types(program.dtype, torch.float32))
        return loss, Items.of(graphs, self.over, program.logits, program.dtype)

    def terms(self, items: Items) -> Tensor:
        """The gap and the curvature, averaged over the graphs that have more than k items."""
        gradient = items.gradient(items.clean, differentiable=torch.is_grad_enabled())[1]
        saliency = saliency_of(gradient)
        top = TopK.of(saliency, items.layout, self.k)
        gap = top.gap(saliency, None if self.pairs is None else top.depth(saliency) < self.pairs)
        curvature = items.curvature(gradient, KAPPA) if self.hessian else torch.zeros_like(gap)
        return (torch.stack([gap, curvature]) * top.ranked).sum(1) / top.ranked.sum().clamp(min=1)

    def on(self, graphs: Graphs, strength: float) -> Tensor:
        loss, items = self.forward(graphs, strength)
        if not strength or not (self.gap or self.hessian):
            return loss
        with own_modes(gradients=torch.is_grad_enabled()):
            terms = self.terms(items)
        if self.rescale:
            terms = terms * (loss.detach() + 1) / (terms.detach().abs() + _NEGLIGIBLE)
        return loss + strength * (self.hessian * terms[1] - self.gap * terms[0])


@register_defense
@dataclass
class R2ET(Defense):
    """Training on :class:`R2ETLoss`, by default of a GCN with softplus. It defends explanations, not predictions."""

    name = "r2et"
    ignores_threat = True
    anneal: bool = True
    warm_up: tuple[float, float] = (0.4, 0.6)
    k: int = 4
    over: str = "edges"
    gap: float = 0.1
    hessian: float = 0.1
    pairs: int | None = None
    rescale: bool = True

    def __post_init__(self) -> None:
        _require_settings(self.k, self.over, self.gap, self.hessian, self.pairs)

    def architecture(self, graphs: Graphs, classes: int, threat: Threat) -> nn.Module:
        return GraphClassifier(graphs.features.size(1), classes, activation=nn.Softplus(beta=5))

    def loss(self, model: nn.Module, threat: Threat, num_graphs: int) -> Loss:
        return R2ETLoss(model, self.k, self.over, self.gap, self.hessian, self.pairs, self.rescale)

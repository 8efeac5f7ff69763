"""A deterministic model with a proved bound that needs no held-out graphs."""

import hashlib
import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from pyg_bound.bounds.self_certified import Draw, self_certified_bound
from pyg_bound.defenses.base import register_defense
from pyg_bound.defenses.live import LiveModel
from pyg_bound.defenses.losses import cross_entropy, softened_error
from pyg_bound.defenses.robust import FEATURE_KINDS, Certified
from pyg_bound.digests import sample_digest, weights_digest
from pyg_bound.lowering.snapshot import all_tensors
from pyg_bound.program.graphs import Graphs
from pyg_bound.program.program import Program
from pyg_bound.threat import Threat
from pyg_bound.verification.differentiable import training_bounds

#: The priors' widths. With the random start as their mean, they are fixed before any graph is seen.
PRIOR_SCALES = tuple(2 ** (k / 2) for k in range(-14, 2))
_DELTA = 0.05


def _restart(model: nn.Module) -> None:
    """Draws fresh weights, since the prior may not depend on anything that the model has learnt."""
    paths = set(all_tensors(model))
    for tensor in all_tensors(model).values():
        if tensor.is_floating_point():
            tensor.detach().fill_(torch.nan)
    for module in model.modules():
        if hasattr(module, "reset_parameters"):
            module.reset_parameters()  # type: ignore[operator]
    stale = [path for path, tensor in all_tensors(model).items() if bool(tensor.isnan().any())]
    if stale or paths != set(all_tensors(model)):
        raise ValueError(f"self-certified needs a random start, but no reset_parameters() sets {', '.join(stale)}")


class _Gaussian:
    """A diagonal Gaussian over the model's parameters, as one vector."""

    def __init__(self, model: nn.Module, live: LiveModel, graphs: Graphs) -> None:
        self.model, self._program = model, live.program(graphs)
        self.shapes = {path: tensor.shape for path, tensor in model.named_parameters() if tensor.requires_grad}
        self.start = torch.cat([model.get_parameter(path).detach().flatten() for path in self.shapes])
        self.mean = self.start.clone().requires_grad_()
        self.log_prior = self.start.new_tensor(math.log(0.1)).requires_grad_()
        #: ln(σ / s) of each parameter, or with ``sensitivity`` the one ln η² of equation (14).
        self.narrowing = torch.zeros_like(self.start).requires_grad_()
        self.sensitivity: Tensor | None = None

    def tensors(self, vector: Tensor) -> dict[str, Tensor]:
        pieces = vector.split([shape.numel() for shape in self.shapes.values()])
        return {path: piece.view(shape) for (path, shape), piece in zip(self.shapes.items(), pieces, strict=True)}

    def program(self, vector: Tensor) -> Program:
        return self._program.reading({**all_tensors(self.model), **self.tensors(vector)}, vector.dtype)

    def log_scales(self) -> Tensor:
        if self.sensitivity is None:
            return self.log_prior + self.narrowing
        return self.log_prior - torch.log1p((5 * self.narrowing[0]).exp() * self.sensitivity) / 2

    def measure_sensitivity(self, graphs: Graphs) -> None:
        """Updates the mean diagonal of JᵀJ. Random signs keep the graphs' Jacobians from adding up."""
        logits = self.program(self.mean).logits(graphs)
        signs = torch.randn_like(logits).sign()
        found = torch.autograd.grad((logits * signs).sum(), self.mean)[0] ** 2 / len(graphs)
        self.sensitivity = found if self.sensitivity is None else self.sensitivity.lerp(found, 0.05)

    def divergence(self) -> Tensor:
        log_ratio = self.log_scales() - self.log_prior
        moved = (self.mean - self.start) ** 2 / (2 * self.log_prior).exp()
        return ((2 * log_ratio).exp() + moved - 1 - 2 * log_ratio).sum() / 2

    def log_ratio(self, vector: Tensor, prior_scale: float) -> float:
        scales = self.log_scales().double().exp()
        posterior = torch.distributions.Normal(self.mean.double(), scales).log_prob(vector.double())
        return float(
            (posterior - torch.distributions.Normal(self.start.double(), prior_scale).log_prob(vector.double())).sum()
        )


@register_defense
@dataclass
class SelfCertified(Certified):
    """Learns a Gaussian around the weights from a random start, and keeps the best of ``draws`` networks.

    ``BoundHook`` then reports the ``self-certified`` bound when it is given exactly the training graphs.

    Args:
        covariance: ``"learned"`` trains each variance. ``"jacobian"`` is the paper's (14), with the measured
            diagonal of JᵀJ in place of its worst case.
    """

    name = "self-certified"
    epochs: int = 60
    learning_rate: float = 0.01
    batch_size: int = 128
    warm_up: tuple[float, float] = (0.0, 0.3)
    width: int | None = 0
    depth: int | None = 0
    head_width: int = 0
    draws: int = 32
    covariance: str = "jacobian"

    def fit(self, model: nn.Module, graphs: Graphs, threat: Threat, progress: bool) -> None:
        if self.covariance not in ("learned", "jacobian"):
            raise ValueError(f"covariance must be 'learned' or 'jacobian', not {self.covariance!r}")
        # In eval mode BatchNorm keeps its fresh statistics, which the graphs must not influence.
        _restart(model.eval())
        gaussian = _Gaussian(model, LiveModel(model, threat), graphs)
        choices = len(PRIOR_SCALES) * len(FEATURE_KINDS) * self.draws
        fixed_nats = math.log(2 * math.sqrt(len(graphs)) * choices / _DELTA)

        def objective(batch: Graphs, strength: float) -> Tensor:
            if self.covariance == "jacobian":
                gaussian.measure_sensitivity(batch)
            noise = gaussian.log_scales().exp() * torch.randn_like(gaussian.mean)
            leads = [training_bounds(gaussian.program(gaussian.mean + sign * noise), batch, threat) for sign in (1, -1)]
            both = torch.cat(leads)
            # Cross-entropy finds the way at first, and the softened error is what the bound counts.
            error = torch.lerp(cross_entropy(both), softened_error(both), strength)
            return error + strength * ((gaussian.divergence() + fixed_nats) / (2 * len(graphs))).sqrt()

        self.descend([gaussian.mean, gaussian.log_prior, gaussian.narrowing], objective, graphs, progress)
        with torch.no_grad():
            vector, log_ratio = self._best_draw(gaussian, graphs, threat, choices)
            for path, value in gaussian.tensors(vector).items():
                model.get_parameter(path).copy_(value)
        model.self_certificate = Draw(log_ratio, choices, threat, weights_digest(model), sample_digest(graphs))  # type: ignore[assignment]

    def _best_draw(self, gaussian: _Gaussian, graphs: Graphs, threat: Threat, choices: int) -> tuple[Tensor, float]:
        prior_scale = min(PRIOR_SCALES, key=lambda scale: abs(math.log(scale) - float(gaussian.log_prior)))
        gaussian.log_prior.fill_(math.log(prior_scale))
        # The draws share no stream with initialisation or training.
        seed = hashlib.sha256(f"draws {torch.initial_seed()}".encode()).digest()
        generator = torch.Generator().manual_seed(int.from_bytes(seed[:8]))
        found = []
        for _ in range(self.draws):
            noise = torch.randn(len(gaussian.mean), generator=generator).to(gaussian.mean)
            vector = gaussian.mean + gaussian.log_scales().exp() * noise
            program, log_ratio = gaussian.program(vector), gaussian.log_ratio(vector, prior_scale)
            leads = torch.cat(
                [training_bounds(program, graphs.select(part), threat) for part in graphs.indices.split(1024)]
            )
            error = 1 - float((leads > 0).all(1).float().mean())
            found.append(
                (self_certified_bound(error, len(graphs), log_ratio, choices, _DELTA).value, vector, log_ratio)
            )
        return min(found, key=lambda draw: draw[0])[1:]

"""A gated mixture of softmax policies, and its EM. Mathematics on tables alone."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor

from pyg_bound.attacks.learned.choices import Choices

_LBFGS_STEPS = 6
#: A feature that varies less than this is a constant with rounding errors.
_LEAST_SPREAD = 1e-6


@dataclass(frozen=True)
class Mixture:
    """``p(a|s) = Σ_k softmax_k(Φu) · softmax_a(θ_kᵀf)``, with f and u standardised.

    Attributes:
        theta, phi: ``[experts, features]`` and ``[experts, context]``.
        centre, scale: Of the features, followed by those of the context.
    """

    theta: Tensor
    phi: Tensor
    centre: Tensor
    scale: Tensor

    @staticmethod
    def uniform(table: Choices) -> "Mixture":
        """One indifferent expert. A feature's scale is its spread within a state, which is all that a softmax sees."""
        share = table.log_weight.softmax(1)[..., None]
        mean = table.features @ share
        variance = ((table.features - mean).square() @ share).mean((0, 2))
        centre = torch.cat([mean.mean((0, 2)), table.context.mean(0)])
        spread = torch.cat([variance.sqrt(), table.context.std(0, correction=0)])
        centre[len(variance)] = 0  # The gate's bias stays 1.
        theta, phi = torch.zeros_like(variance[None]), torch.zeros_like(table.context[:1])
        return Mixture(theta, phi, centre, spread.where(spread > _LEAST_SPREAD, 1))

    @property
    def _width(self) -> int:
        return self.theta.size(1)

    def _context(self, table: Choices) -> Tensor:
        return (table.context - self.centre[self._width :]) / self.scale[self._width :]

    def log_gate(self, table: Choices) -> Tensor:
        """``log α_k(s)``, ``[states, experts]``."""
        return (self._context(table) @ self.phi.T).log_softmax(1)

    def log_experts(self, table: Choices) -> Tensor:
        """``log p_k(a|s)`` plus the flip's log-weight, ``[states, experts, flips]``."""
        weights = (self.theta / self.scale[: self._width]).expand(len(table), -1, -1)
        return table.log_weight[:, None].baddbmm(weights, table.features).log_softmax(2)

    def log_probabilities(self, table: Choices) -> Tensor:
        """``log p(a|s)``, ``[states, flips]``."""
        return (self.log_gate(table)[..., None] + self.log_experts(table)).logsumexp(1)

    def rewards(self, table: Choices) -> Tensor:
        """``Σ_k α_k(s) · θ_kᵀf(s, a)``, ``[states, flips]``. Its softmax is not ``p``."""
        standardised = (table.features - self.centre[: self._width, None]) / self.scale[: self._width, None]
        return ((self.log_gate(table).exp() @ self.theta)[:, None] @ standardised)[:, 0]

    def log_joint(self, table: Choices) -> Tensor:
        """``log α_k(s) + log p_k(a|s)`` of the recorded flips. Its softmax is the responsibilities."""
        return self.log_gate(table) + table.at_chosen(self.log_experts(table))

    def penalty(self, ridge: float) -> Tensor:
        return ridge / 2 * (self.theta.square().sum() + self.phi.square().sum())

    def expected_objective(self, table: Choices, responsibility: Tensor, ridge: float) -> tuple[Tensor, Tensor]:
        """What the M-step raises, and its gradient with respect to θ and Φ side by side."""
        log_gate, log_experts = self.log_gate(table), self.log_experts(table)
        value = (responsibility * (log_gate + table.at_chosen(log_experts))).sum() - self.penalty(ridge)
        surprise = table.at_chosen(table.features)[:, None] - log_experts.exp_() @ table.features.mT
        theta = (responsibility[..., None] * surprise).sum(0) / self.scale[: self._width] - ridge * self.theta
        phi = (responsibility - log_gate.exp()).T @ self._context(table) - ridge * self.phi
        return value, torch.cat([theta, phi], 1)

    def _maximised(self, table: Choices, responsibility: Tensor, ridge: float) -> "Mixture":
        start = torch.cat([self.theta, self.phi], 1)
        # An expert's curvature grows with its share of the steps, and a few L-BFGS steps could not learn that.
        unit = (responsibility.sum(0) + ridge + 1).rsqrt()[:, None]

        def moved(step: np.ndarray) -> Mixture:
            both = start + unit * torch.from_numpy(step).to(start).view_as(start)
            return replace(self, theta=both[:, : self._width], phi=both[:, self._width :])

        def cost(step: np.ndarray) -> tuple[float, np.ndarray]:
            value, gradient = moved(step).expected_objective(table, responsibility, ridge)
            return -float(value), -(unit * gradient).flatten().cpu().numpy()

        options = {"maxiter": _LBFGS_STEPS}
        return moved(minimize(cost, np.zeros(start.numel()), jac=True, method="L-BFGS-B", options=options).x)

    def em(self, table: Choices, ridge: float) -> Iterator[tuple["Mixture", float]]:
        """This mixture and each later one, with its penalised log-likelihood, which never falls."""
        mixture = self
        while True:
            joint = mixture.log_joint(table)
            yield mixture, float(joint.logsumexp(1).sum() - mixture.penalty(ridge))
            mixture = mixture._maximised(table, joint.softmax(1), ridge)

"""The models of Liang, Yi, Wen and Jin (arXiv 2606.06293)."""

from collections.abc import Callable
from itertools import pairwise

from torch import Tensor, nn
from torch_geometric.nn import GCNConv, global_mean_pool
from torch_geometric.nn.resolver import activation_resolver

ActivationChoice = str | Callable[[Tensor], Tensor] | None


def _activation(choice: ActivationChoice) -> Callable[[Tensor], Tensor]:
    return nn.Identity() if choice in (None, "identity") else activation_resolver(choice)


def _require_depth(num_layers: int) -> None:
    if num_layers < 2:
        raise ValueError(f"num_layers counts the readout too, so it is at least 2, not {num_layers}")


class MPGNN(nn.Module):
    """Equation (1): ``H_j = φ(X U_j + ρ(P ψ(H_{j−1}) W_j))`` from ``H_0 = 0``, then a mean and ``W_l``.

    ``W_1`` multiplies zero and is left out.

    Args:
        num_layers: The paper's l, the readout included.
        phi, rho, psi: Activations, by name or as functions. None is the identity.
        tied: All layers share one U and one W (Remark 4).
    """

    def __init__(
        self,
        in_channels: int,
        hidden_channels: int,
        out_channels: int,
        num_layers: int,
        phi: ActivationChoice = "relu",
        rho: ActivationChoice = None,
        psi: ActivationChoice = None,
        tied: bool = False,
    ) -> None:
        super().__init__()
        _require_depth(num_layers)
        self.num_layers = num_layers
        self.phi, self.rho, self.psi = _activation(phi), _activation(rho), _activation(psi)
        inputs, messages = (min(count, 1) if tied else count for count in (num_layers - 1, num_layers - 2))
        self.U = nn.ModuleList(nn.Linear(in_channels, hidden_channels, bias=False) for _ in range(inputs))
        self.W = nn.ModuleList(GCNConv(hidden_channels, hidden_channels, bias=False) for _ in range(messages))
        self.readout = nn.Linear(hidden_channels, out_channels, bias=False)

    def forward(self, x: Tensor, edge_index: Tensor, batch: Tensor | None = None) -> Tensor:
        h = self.phi(self.U[0](x))
        for layer in range(1, self.num_layers - 1):
            message = self.W[(layer - 1) % len(self.W)](self.psi(h), edge_index)
            h = self.phi(self.U[layer % len(self.U)](x) + self.rho(message))
        return self.readout(global_mean_pool(h, batch))


class GCN(nn.Module):
    """The bias-free special case ``H_j = relu(P H_{j−1} W_j)`` from ``H_0 = X``, then a mean and ``W_l``.

    Args:
        num_layers: The paper's l, the readout included.
    """

    def __init__(self, in_channels: int, hidden_channels: int, out_channels: int, num_layers: int) -> None:
        super().__init__()
        _require_depth(num_layers)
        widths = [in_channels, *[hidden_channels] * (num_layers - 1)]
        self.W = nn.ModuleList(GCNConv(before, after, bias=False) for before, after in pairwise(widths))
        self.readout = nn.Linear(hidden_channels, out_channels, bias=False)

    def forward(self, x: Tensor, edge_index: Tensor, batch: Tensor | None = None) -> Tensor:
        for conv in self.W:
            x = conv(x, edge_index).relu()
        return self.readout(global_mean_pool(x, batch))

"""scikit-learn's bundled handwritten digits (Alpaydin and Kaynak 1998) as graphs."""

import torch
import torch.nn.functional as F
from torch_geometric.data import Data

_SIDE = 8
_INK = 4


def digit_graphs() -> list[Data]:
    """Pixels darker than 4 of 16 are nodes, joined to their 8 neighbours.

    A node's features are its one-hot row, its one-hot column and its intensity over 16.
    """
    from sklearn.datasets import load_digits

    images, labels = (torch.from_numpy(array) for array in load_digits(return_X_y=True))
    place = torch.cartesian_prod(torch.arange(_SIDE), torch.arange(_SIDE))
    touching = (place[:, None] - place).abs().amax(2) == 1
    position = F.one_hot(place, _SIDE).flatten(1)
    graphs = []
    for image, label in zip(images, labels, strict=True):
        inked = image > _INK
        x = torch.cat([position[inked], image[inked, None] / 16], dim=1).float()
        graphs.append(Data(x=x, edge_index=touching[inked][:, inked].nonzero().T.contiguous(), y=label.view(1).long()))
    return graphs

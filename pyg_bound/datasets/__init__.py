"""The built-in ``digits`` set, TU datasets by name, and the split."""

from pyg_bound.datasets.loading import Dataset, load_dataset

__all__ = ["Dataset", "load_dataset"]

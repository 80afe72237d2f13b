"""The ATen operators that the back end takes, each as formulas in the language."""

from kachel.torch.backend.rules import convolution, indexing, pointwise, products, reductions, views
from kachel.torch.backend.rules.table import RULES

__all__ = ["RULES", "convolution", "indexing", "pointwise", "products", "reductions", "views"]

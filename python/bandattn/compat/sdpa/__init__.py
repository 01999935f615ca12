"""PyTorch's `scaled_dot_product_attention`, and a way to route a whole model's calls to it."""

from ._function import scaled_dot_product_attention
from ._route import Calls, route

__all__ = ["Calls", "route", "scaled_dot_product_attention"]

"""PyTorch's `scaled_dot_product_attention`, and a way to route a whole model's calls to it."""

from ._counts import Calls
from ._function import scaled_dot_product_attention
from ._route import install, route

__all__ = ["Calls", "install", "route", "scaled_dot_product_attention"]

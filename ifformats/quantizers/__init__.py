"""Quantizing tensors: the public functions, packed tensors, and the back ends."""

"""Rounding, scales and noise, written once for both plain torch and the CPU kernel.

The reference back end calls these functions with tensors. The CPU kernel calls them with `cpu.lanes.Lanes`, which has
the same methods and writes LLVM instructions in place of computing. So the code here uses only operators, the tensor
methods that `Lanes` has, and `primitives`, and it never branches on a value.
"""

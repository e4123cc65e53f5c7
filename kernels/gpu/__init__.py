"""The GPU back end, in Triton. It gives the same numbers as `kernels.arithmetic`."""

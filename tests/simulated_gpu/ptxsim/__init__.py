"""Runs the PTX that Triton compiles, on a CPU. See README.md."""

from tests.simulated_gpu.ptxsim.driver import EmulatedGpu, Record, emulate
from tests.simulated_gpu.ptxsim.errors import Fault, Unsupported
from tests.simulated_gpu.ptxsim.threads import Leeway

__all__ = ["EmulatedGpu", "Fault", "Leeway", "Record", "Unsupported", "emulate"]

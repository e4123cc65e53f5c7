"""Faults that only compiled kernels can have."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from benchmarks.kernel_cases import OPERANDS, Layout, plain
from ifformats.kernels.gpu import launch
from ifformats.kernels.outputs import Packed
from ifformats.quantizers import reference
from tests.simulated_gpu.comparison import assert_kernels_equal_the_reference, run
from tests.simulated_gpu.ptxsim import Leeway, emulate, machine

PACKED = plain("if4", packed=True)
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
INT4 = torch.arange(8.0, dtype=torch.float64) * torch.tensor(6 / 7).double()


def rounded(x, grid):
    return grid[(x[..., None] - grid).abs().argmin(-1)]


def near_ties(count):
    """Groups whose two errors differ by just the tie margin. The peak is 6, so the step is 1."""
    x = (torch.rand(200 * count, 16) * 6).double()
    x[:, 0], x[:, 1] = 6, 0
    gain = ((x - rounded(x, FP4)) ** 2 - (x - rounded(x, INT4)) ** 2).sum(1)
    x[:, 1] = gain + 0.25 - PACKED[0].tie_margin  # solved for, where FP4 gives 1/2 and INT4 gives 0
    return x[(x[:, 1] > 0.26) & (x[:, 1] < 0.42)][:count].float()


ARRANGEMENTS = {
    "vectors": lambda x: (x, PACKED),
    "odd width": lambda x: (F.pad(x, (0, 1)), PACKED),
    "misaligned": lambda x: (Layout((64, 128), (128, 1), offset=1).place(x), PACKED),
    "transposed": lambda x: (x.T.contiguous().T, PACKED),
    "column operand": lambda x: (x.T.contiguous(), PACKED[::-1]),
    "column-major": lambda x: (x, plain("if4", column_major=True)),
    "small tile": lambda x: (x[:1], PACKED),
}


@pytest.mark.parametrize("arrangement", ARRANGEMENTS)
def test_near_a_tie_all_threads_of_a_group_choose_the_same_grid(arrangement, gpu):
    gpu.leeway = Leeway(contract=True)
    x = near_ties(64 * 8).view(64, 128)
    (values,) = run(launch, *ARRANGEMENTS[arrangement](x))[1]
    values, exact = values[:, :128].reshape(-1, 16).double(), x[: len(values)].view(-1, 16).double()
    on_fp4, on_int4 = ((values - rounded(exact, grid)).abs().amax(1) < 1e-5 for grid in (FP4, INT4))
    assert (on_fp4 | on_int4).all()
    assert len(values) < 512 or (on_fp4.any() and on_int4.any())


@pytest.mark.parametrize(("arch", "operands"), [(86, "gradient"), (89, "weight again"), (120, "weight again")])
def test_fp32_with_the_largest_rotation_fits_the_smaller_gpus(arch, operands):
    with emulate(arch):  # it refuses a kernel that needs more shared memory than that GPU has
        assert_kernels_equal_the_reference(torch.randn(128, 128), OPERANDS[f"if4_mseden {operands}"], arch)


def test_packed_codes_may_start_at_any_byte(gpu):
    (packed, _), (expected,) = run(reference, torch.randn(128, 256).bfloat16(), PACKED)
    codes = Layout(packed.codes.shape, packed.codes.stride(), offset=1).place(packed.codes)
    assert torch.equal(launch.dequantize(packed._replace(codes=codes), 256, torch.bfloat16, PACKED[0]), expected)


def test_a_row_just_under_two_to_the_31(gpu, monkeypatch):
    """Only the first program runs. The rest of the memory is never touched, and so costs nothing."""
    torch.use_deterministic_algorithms(False)
    run_all = machine.run
    monkeypatch.setattr(machine, "run", lambda kernel, grid: run_all(kernel, replace(grid, grid=(1, 1, 1))))
    x = torch.empty(1, 2**31 - 8, dtype=torch.bfloat16)
    x[:, :8192] = start = torch.randn(1, 8192).bfloat16()
    (packed, _), (values,) = run(launch, x, PACKED)
    (wanted, _), (expected,) = run(reference, start, PACKED)
    assert all(map(torch.equal, Packed(packed.codes[:, :4096], packed.scales[:, :512], packed.tensor_scale), wanted))
    assert torch.equal(values[:, :8192], expected)


def test_the_largest_fp32_value_can_be_rotated(gpu):
    x = torch.zeros(64, 128)
    x[0, 0] = torch.finfo(torch.float32).max
    (actual,), (expected,) = (run(kernels, x, OPERANDS["gradient column"])[1] for kernels in (launch, reference))
    assert expected.isfinite().all() and torch.equal(actual, expected)

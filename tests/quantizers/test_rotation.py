"""The Hadamard transform inside the quantizers, and both operands from one read."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from ifformats import FORMATS, fake_quantize
from ifformats.kernels.spec import Spec
from ifformats.quantizers.quantizer import Quantizer
from tests.support import BACKENDS, DEVICE, DTYPES, assert_same, operands, relative_error


def matrix_of(size, backend, fresh=False, seed=0):
    spec = Spec(rotation=size, fresh_signs=fresh)
    return operands(torch.eye(size, device=DEVICE), spec, key=seed, backend=backend)[0].cpu().numpy()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("size", [16, 32, 64, 128])
def test_it_is_signs_times_sylvesters_matrix(size, backend):
    sylvester = np.ones((1, 1))
    while len(sylvester) < size:
        sylvester = np.kron([[1, 1], [1, -1]], sylvester)
    matrices = [matrix_of(size, backend), matrix_of(size, backend, True, 1), matrix_of(size, backend, True, 2)]
    signs = [np.sign(matrix[:, :1]) for matrix in matrices]
    for matrix, sign in zip(matrices, signs, strict=True):
        np.testing.assert_allclose(matrix, sign * sylvester / size**0.5, rtol=1e-6)
        assert abs(sign.mean()) < 0.7
    assert not np.array_equal(signs[1], signs[2])
    np.testing.assert_array_equal(matrix_of(size, backend, seed=9), matrices[0])


def test_it_is_fast_hadamard_transforms():
    library = pytest.importorskip("fast_hadamard_transform")
    x = torch.randn(64, 16, device=DEVICE)
    signs = torch.from_numpy(np.sign(matrix_of(16, "triton")[:, 0])).to(DEVICE)
    (ours,) = operands(x, Spec(rotation=16))
    torch.testing.assert_close(ours, library.hadamard_transform(x * signs, scale=0.25))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("size", [16, 32])
def test_amax_is_taken_after_the_rotation(size, backend):
    x = torch.randn(4 * size, 40, device=DEVICE)
    rotated = (x.T.reshape(-1, size) @ torch.from_numpy(matrix_of(size, backend)).to(DEVICE)).view(40, -1)
    spec = replace(Quantizer(FORMATS["if4"]).spec(), rotation=size)
    (actual,) = operands(x, column=spec, backend=backend)
    assert relative_error(actual, fake_quantize(rotated, "if4")) < 1e-5


CASES = [
    ("if4", "stochastic", 0, 16),
    ("if4", "stochastic", 0, 0),
    ("if4", "nearest", 32, 64),
    ("if4", "eden", 128, 128),
    ("nvfp4", "eden", 16, 32),
    ("if3_bs8", "eden", 64, 16),
    ("mxfp4", "stochastic", 0, 16),
    ("four_over_six", "stochastic", 0, 16),
    ("if6_e2m3", "nearest", 0, 128),
]


@pytest.mark.parametrize("number", range(len(CASES)), ids=[str(case) for case in CASES])
@pytest.mark.parametrize("shape", [(128, 128), (77, 150)], ids=["whole tiles", "ragged tiles"])
@pytest.mark.parametrize("backend", BACKENDS[1:])
def test_one_read_gives_both_operands(number, shape, backend):
    name, rounding, row_rotation, column_rotation = CASES[number]
    # Multiples of 1/32 add up exactly, so the order of a rotation's sums cannot matter.
    x = (torch.randn(shape) * 32).round().div(32).to(DEVICE, DTYPES[(number + shape[0]) % 3])
    base = replace(Quantizer(FORMATS[name], rounding=rounding).spec(), sign_stream=3)
    row = replace(base, rotation=row_rotation, noise_stream=1, fresh_signs=rounding == "eden")
    column = replace(base, rotation=column_rotation, noise_stream=2, fresh_signs=rounding == "eden")
    (expected_row,) = operands(x, row, key=4, backend="reference")
    (expected_column,) = operands(x.T, column, key=4, backend="reference")

    actual_row, actual_column = operands(x, row, replace(column, packed=True), 4, backend)
    assert_same(actual_row, expected_row)
    assert_same(actual_column, expected_column)
    assert_same(operands(x, None, column, 4, backend)[0], expected_column)

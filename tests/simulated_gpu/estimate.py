"""What a step that the null device logged would take on an H200, if each kernel ran at the rate that binds it."""

import functools
import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

import torch
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch.utils._pytree import tree_leaves
from triton.compiler import CompiledKernel

from benchmarks.instructions import count
from ifformats.kernels.gpu import tiling
from tests.simulated_gpu.null_device import note

# Measured on an H200: a copy, a large BF16 product, causal attention, and a quantizer that instructions bind.
BYTES_A_SECOND, FLOPS, ATTENTION_FLOPS, INSTRUCTIONS_A_SECOND = 4.07e12, 770e12, 440e12, 32768 * 2816 / 3.7e-6
SHORTEST_KERNEL = 2e-6  # a guess
# Casting a weight and its gradient, clipping, and AdamW.
BYTES_A_PARAMETER = 6 + 6 + 12 + 28


def _nbytes(values) -> int:
    return sum(value.nbytes for value in tree_leaves(list(values)) if torch.is_tensor(value))


@contextmanager
def noting_costs() -> Iterator[None]:
    """Meanwhile the log also gets the bytes of each Triton kernel's arguments, and the instructions of ours."""
    run_inductor, runner_for = CachingAutotuner.run, CompiledKernel.__getitem__
    instructions = functools.cache(lambda kernel: count("", kernel, 1)["instructions_per_element"])

    def noted_inductor(kernel, *arguments, **options):
        note("inductor", kernel.inductor_meta["kernel_name"], _nbytes(arguments), 0)
        return run_inductor(kernel, *arguments, **options)

    def noted_runner(kernel, grid):
        def run(*arguments):
            note("quantizer", kernel.name, _nbytes(arguments), int(instructions(kernel) * math.prod(grid)))
            runner_for(kernel, grid)(*arguments)

        return run

    tiling.forget_launches()
    with (
        mock.patch.object(CachingAutotuner, "run", noted_inductor),
        mock.patch.object(CompiledKernel, "__getitem__", noted_runner),
    ):
        yield
    tiling.forget_launches()


def kernel_seconds(log: list[list[str]]) -> Counter[tuple[str, str]]:
    """By kind and name. Attention counts for its bytes alone, and ATen's kernels for the least that a launch takes."""
    seconds, noted = Counter(), False
    for kind, *fields in log:
        if kind == "gemm":
            (m, n, k), size = map(int, fields[1:4]), 2 if fields[0] == "bf16" else 4
            moved, computing = size * ((m + n) * k + m * n), 2 * m * n * k / FLOPS
            name = "GEMMs", f"{m} × {n} × {k} {fields[4]}"
        elif kind in ("inductor", "quantizer"):
            moved, computing = int(fields[1]), int(fields[2]) / INSTRUCTIONS_A_SECOND
            name = "Inductor's kernels" if kind == "inductor" else "quantizers", fields[0][:70]
        elif kind in ("kernel", "memset", "copy") and not noted:  # a note stands for the launch after it
            moved, computing, name = 0, 0, ("other launches", kind)
        else:
            noted = False
            continue
        noted = kind in ("inductor", "quantizer")
        seconds[name] += max(moved / BYTES_A_SECOND, computing, SHORTEST_KERNEL)
    return seconds


def print_estimate(log: list[list[str]], trainer, by_kernel: bool) -> None:
    model, length = trainer.settings.model, trainer.settings.training.seq_len
    tokens = trainer.plan.count * trainer.plan.size * length
    seconds, parts = kernel_seconds(log), Counter()
    for (kind, name), each in seconds.most_common():
        parts[kind] += each
        if by_kernel:
            print(f"{each * 1e3:8.2f} ms  {kind}: {name}")
    parameters = sum(parameter.to_local().numel() for parameter in trainer.model.parameters())
    parts["optimizer"] = parameters * BYTES_A_PARAMETER / BYTES_A_SECOND
    print("Estimated for an H200, in ms: " + ", ".join(f"{kind} {each * 1e3:.1f}" for kind, each in parts.items()))
    width = model.dim // trainer.settings.parallelism.tensor
    for document in sorted({length, min(length, 1000)}):
        # Two products forward and five backward, over the half of a document that a token sees on average.
        attention = 7 * 2 * width * model.n_layers * tokens * document / 2 / ATTENTION_FLOPS
        print(
            f"Estimated step with attention over documents of {document:,}: {(parts.total() + attention) * 1e3:.0f} ms"
        )

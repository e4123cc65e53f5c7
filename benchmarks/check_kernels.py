"""Compare the Triton kernels, on a GPU, with the reference on the CPU.

python -m benchmarks.check_kernels [--all]
"""

import argparse
import sys
from collections import Counter

import torch

from benchmarks import checks
from benchmarks.kernel_cases import KEY, Case, all_cases, core_cases, values_of
from ifformats.kernels.gpu import launch
from ifformats.quantizers import reference


def check(case: Case, values: str, device: str) -> Counter[str]:
    """A tensor core rounds a rotation's sums in its own way, so values may be a last place off, and a few may flip."""
    results = []
    for kernels, where in ((launch, device), (reference, "cpu")):
        x = case.make(values, where)
        outputs = kernels.quantize(x, *case.specs, torch.tensor(KEY, device=where), None)
        results.append(torch.cat([each.cpu().flatten() for each in values_of(outputs, x, case.specs, kernels)]))
    actual, expected = results
    if not x.isfinite().all():
        checks.require(not actual[~expected.isfinite()].isfinite().any(), "a NaN or an infinity became a number")
    if not expected.isfinite().all():  # also where a rotation overflows, which depends on the order of its sums
        return Counter()
    differing = int((~actual.isclose(expected, rtol=1e-5, atol=0)).sum())
    checks.require(differing <= 0.005 * len(actual), f"{differing} of {len(actual)} values differ")
    return Counter(differing=differing, values=len(actual))


def main(cases: list[Case], device: str = "cuda") -> int:
    totals, failures = Counter[str](), 0
    for case in cases:
        for values in case.values:
            try:
                totals += check(case, values, device)
            except AssertionError as failure:
                failures += 1
                print(f"FAILED {case.name}, {values}: {failure}", flush=True)
    share = 1 - totals["differing"] / max(totals["values"], 1)
    print(f"Kernels: {share:.3%} of {totals['values']:,} values in {len(cases)} cases equal the reference's.")
    return 1 if failures else 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--all", action="store_true", help="every case, and not only the core ones")
    sys.exit(main(list(all_cases() if parser.parse_args().all else core_cases())))

"""`ifformats profile` counts what can be counted by hand."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from ifformats import QuantLinear, load_recipe
from ifformats.cli import main
from ifformats.mac.projection import FIGURES
from ifformats.profiler.costs import cost_rows, macs_by_kind, native_projection
from ifformats.profiler.display import print_profile
from ifformats.profiler.tracing import TracedOps, integer_shares
from ifformats.recipe.records import OPERANDS
from tests.support import DEVICE

TOKENS, DIM, HIDDEN, VOCABULARY = 2 * 32, 64, 192, 1024
SMALL = [
    "preset=tiny",
    "training.seq_len=32",
    "training.global_batch_size=2",
    "model.n_layers=3",
    "training.compile=false",
]


def test_the_report(tmp_path, capsys):
    command = [sys.executable, "-m", "ifformats", "profile", *SMALL, "--json", "--steps", "1", "--trace", "trace.json"]
    report = json.loads(subprocess.check_output(command, cwd=tmp_path))
    block = TOKENS * DIM * (4 * DIM + 3 * HIDDEN) * 3
    assert report["macs"]["high precision"] == block + TOKENS * DIM * VOCABULARY * 3
    assert sum(report["macs"].values()) - report["macs"]["high precision"] == pytest.approx(2 * block)
    assert all(report["macs"].values())
    assert report["overhead"] == pytest.approx(report["step"]["seconds"] / report["bf16_step"]["seconds"] - 1)

    rows = {(row["layer"], row["operand"]): row for row in report["kernels"]}
    gradient = rows["MLP gate, up", "dgrad.grad + wgrad.grad"]
    size = getattr(torch, report["precision"]).itemsize
    assert (gradient["calls"], gradient["bytes"]) == (4, 4 * 4 * TOKENS * HIDDEN * size)  # two reads, two writes
    assert all(row["seconds"] > 0 and row["ceiling_share"] > 0 for row in rows.values())
    for sums in (report["by_operand"], report["by_layer_type"]):
        total = sum(each["quantize_seconds"] + each["gemm_seconds"] for each in sums)
        assert total == pytest.approx(sum(row["seconds"] for row in report["kernels"]))
    assert len(list(tmp_path.iterdir())) == 1 and json.loads((tmp_path / "trace.json").read_text())["traceEvents"]

    projection, four_bit = report["projection"], [row for row in rows.values() if row["operand"] in OPERANDS]
    assert projection["integer_pair_share"] == pytest.approx(1 - report["macs"]["FP×FP"] / (2 * block))
    assert projection["gemm_seconds"] == pytest.approx(sum(row["seconds"] for row in four_bit))

    print_profile(report)
    out = capsys.readouterr().out
    assert "overhead over bf16" in out and "Projection, not a measurement" in out


@pytest.mark.parametrize(("format", "projected"), [("if4", True), ("nvfp4", True), ("if6_e2m3", False), (None, False)])
def test_only_formats_of_the_mac_are_projected(format, projected):
    rows = [{"kind": "GEMM", "layer": "mine", "operand": gemm, "macs": 10, "seconds": 2.0} for gemm in OPERANDS]
    recipe = load_recipe("if4_hadamard", {"format": format, "wgrad.format": None})
    projection = native_projection(rows, recipe, {"FP×INT": 4, "INT×INT": 1}, 10.0)
    assert (projection is not None) == projected
    if projected:  # 6 s stay as they are, and 4 s become 1 s
        depth, area = (
            json.loads(FIGURES.read_text())["datapaths"]["paper"]["overhead"][key] for key in ("depth", "area")
        )
        assert projection["nvfp4_seconds"] == 7
        assert projection["if4_seconds"]["paper"] == pytest.approx(
            {"integer_pairs_pay": 7 + depth / 4, "same_units": 7 + depth, "same_area": 6 + (1 + depth) * (1 + area)}
        )


@pytest.mark.parametrize("compiled", [False, True])
def test_tracing_changes_nothing_and_sees_every_step(compiled):
    layer = QuantLinear(32, 48, False, DEVICE, recipe="nvfp4_wgrad_nvint4", backend="triton")
    x = torch.randn(16, 32, device=DEVICE, requires_grad=True)

    def gradients(run):
        torch.manual_seed(0)
        return torch.autograd.grad(run(x).square().sum(), (x, layer.weight))

    expected = gradients(layer)
    layer.ops = TracedOps("mine")
    run = torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer
    with integer_shares() as shares:
        assert all(map(torch.equal, gradients(run), expected))
    with torch.profiler.profile(record_shapes=True) as profiler:
        gradients(run)
    rows = cost_rows(profiler.events(), DEVICE == "cuda", 4, {"bytes_per_second": 1, "macs_per_second": 1})
    assert sorted(row["kind"] for row in rows) == ["GEMM"] * 3 + ["amax + quantize"] * 3 + ["unpack"]
    one = 16 * 32 * 48
    assert macs_by_kind(rows, layer.recipe, shares) == {
        "FP×FP": 2 * one,
        "FP×INT": 0,
        "INT×INT": one,
        "high precision": 0,
    }


def test_bad_input_is_refused_first(capsys):
    assert main(["profile", "recipe=if4_hadamrd"]) == 2
    assert "did you mean if4_hadamard" in capsys.readouterr().err


def test_the_benchmark_runs(tmp_path):
    cases = ["if4, 1×4096", "dequantize if3", "1024→1024, 16 tokens"]
    command = [sys.executable, "-m", "benchmarks.speed", "--out", tmp_path / "speed.json", "--only", *cases]
    table = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True)
    rows = json.loads((tmp_path / "speed.json").read_text())["rows"]
    assert len(rows) == 3 and all(row["seconds"]["ours"] > 0 and f"| {row['name']} |" in table for row in rows)

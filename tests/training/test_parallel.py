"""Several gloo ranks against one."""

import shutil
import signal
from collections import Counter
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from ifformats.training.compose import load_config
from ifformats.training.load import load_run
from ifformats.training.model import build_model
from ifformats.training.session import open_trainer
from tests.training.harness import MICRO, Job, after_step, column, results, signal_self, tensor_files, train

LAYOUTS = {
    "fsdp 2": (2, []),
    "fsdp 3, uneven": (3, []),
    "fsdp 4": (4, []),
    "hsdp 2x2, resharding": (4, ["parallelism.replicate=2", "parallelism.reshard=true"]),
    "tp 2": (2, ["parallelism=tp"]),
    "fsdp 2 x tp 2": (4, ["parallelism=tp"]),
}


def assert_same_run(folder, reference, tolerance):
    for key in ("loss", "validation_loss"):
        assert column(folder, key) == pytest.approx(column(reference, key), rel=tolerance)
    assert column(folder, "grad_norm") == pytest.approx(column(reference, "grad_norm"), rel=10 * tolerance)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_equals_one_rank(unbroken, layout):
    ranks, overrides = LAYOUTS[layout]
    common = ("recipe=bf16", "training.global_batch_size=8", "training.micro_batch_size=2")
    many, one = unbroken(*common, *overrides, ranks=ranks), unbroken(*common)
    assert_same_run(many, one, 1e-5)
    torch.testing.assert_close(load_run(many).model.state_dict(), load_run(one).model.state_dict(), atol=1e-4, rtol=0)


def test_in_bf16_two_ranks_match_one_to_rounding(unbroken):
    overrides = ("recipe=bf16", "training.precision=bfloat16")
    assert_same_run(unbroken(*overrides, ranks=2), unbroken(*overrides), 1e-3)
    assert column(unbroken(*overrides)) != column(unbroken("recipe=bf16"))


def test_tensor_parallel_shards_share_their_tensor_scale(unbroken):
    # Without noise, quantization is the same function on shards as on whole tensors.
    nearest = ("recipe.dgrad.grad.rounding=nearest", "recipe.wgrad.grad.rounding=nearest", "training.steps=1")
    assert_same_run(unbroken(*nearest, "parallelism=tp", ranks=2), unbroken(*nearest), 1e-6)


def test_quantized_fsdp_with_tp_and_checkpointing_resumes_exactly(tmp_path, unbroken):
    common = ("parallelism=tp", "training.steps=2", "validation.interval=0")
    overrides = (*common, "training.activation_checkpoint=full")
    train(tmp_path, *overrides, ranks=4, prepare=partial(after_step, 1, partial(signal_self, signal.SIGTERM)))
    assert "resuming from step 1" in train(tmp_path, *overrides, ranks=4).ok().out
    reference = unbroken(*common, ranks=4)
    assert results(tmp_path) == results(reference)
    assert tensor_files(tmp_path) == tensor_files(reference)


def test_a_checkpoint_opens_on_any_layout(tmp_path, unbroken):
    for step, (ranks, layout) in enumerate([(2, "fsdp"), (3, "fsdp"), (2, "tp"), (1, "fsdp")], start=1):
        stop = partial(after_step, step, partial(signal_self, signal.SIGTERM))
        outcome = train(tmp_path, "recipe=bf16", f"parallelism={layout}", ranks=ranks, prepare=stop)
        assert f"step {step} is saved" in outcome.out, outcome.err
        assert "cannot be kept" not in outcome.out
    train(tmp_path, "recipe=bf16").ok()
    assert_same_run(tmp_path, unbroken("recipe=bf16"), 1e-5)


def test_a_lost_data_order_is_reported(tmp_path, unbroken):
    folder = shutil.copytree(unbroken(), tmp_path / "run")
    outcome = train(folder, "data.ranks_per_stream=1", "training.steps=7", ranks=2).ok()
    assert outcome.out.count("The data order cannot be kept") == 1


def inspect_ranks(folder, overrides):
    with open_trainer(load_config([*MICRO, f"run.dir={folder}", *overrides])) as trainer:
        weights = {name: weight.full_tensor().cpu() for name, weight in trainer.model.state_dict().items()}
        with torch.profiler.profile() as profile:
            trainer.train_step()
        calls = Counter(event.name.split(" (")[0] for event in profile.events())
        trainer.validation_loss()
        sharded = all(isinstance(weight, DTensor) for weight in trainer.model.parameters())
        rows = [tuple(row) for _ in range(5) for row in next(trainer.dataloader)[0]["input"].tolist()]
        key = trainer.model.get_submodule("layers.0.attention.wo").noise_key.item()
        dist.barrier()
        return {"weights": weights, "calls": calls, "sharded": sharded, "rows": rows, "key": key}


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    overrides = ["training.global_batch_size=8", "training.micro_batch_size=1", "data.ranks_per_stream=1"]
    return Job(inspect_ranks, tmp_path_factory.mktemp("run"), overrides, ranks=2).wait().ok().values


def test_shards_start_from_the_unsharded_weights(two_ranks):
    torch.testing.assert_close(
        two_ranks[1]["weights"], dict(build_model(load_config(MICRO)).state_dict()), rtol=0, atol=0
    )


def test_four_micro_batches_communicate_as_one_would(two_ranks):
    units = 4  # the embedding, two blocks, and the head
    assert two_ranks[0]["calls"]["FSDP::all_gather"] == units
    assert two_ranks[0]["calls"]["FSDP::post_backward_reduce"] == units


def test_validation_leaves_the_parameters_sharded(two_ranks):
    assert two_ranks[0]["sharded"]


def test_ranks_have_their_own_text_and_noise(two_ranks):
    first, second = two_ranks
    assert len({*first["rows"], *second["rows"]}) == 40
    assert first["key"] != second["key"]

"""The examples in the manual run."""

import re
import shlex
from pathlib import Path

import pytest
import torch

from ifformats import QuantLinear, load_recipe
from ifformats.training.compose import load_config
from tests.support import BACKENDS, DEVICE, relative_error

ROOT = Path(__file__).parents[1]
PAGES = ["README.md", "docs/formats.md", "docs/recipes.md", "docs/mac.md"]


def blocks(language):
    text = "".join((ROOT / page).read_text(encoding="utf-8") for page in PAGES)
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


@pytest.mark.parametrize("code", blocks("python"), ids=lambda code: "")
def test_python_examples(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(code, names)
    assert "ifformats" in names


@pytest.mark.parametrize("text", blocks("yaml"), ids=lambda text: "")
def test_recipe_files_train_on_every_back_end(text, tmp_path):
    (tmp_path / "mine.yaml").write_text(text)
    recipe = load_config([f"recipe={tmp_path / 'mine.yaml'}"]).recipe
    assert recipe.forward != load_recipe("if4_hadamard").forward
    x, gradients = torch.randn(32, 48, device=DEVICE), []
    for backend in BACKENDS:
        torch.manual_seed(0)
        layer = QuantLinear(48, 32, device=DEVICE, recipe=recipe, backend=backend)
        gradients += torch.autograd.grad(layer(x).square().sum(), layer.weight)
    assert all(relative_error(each, gradients[0]) < 1e-4 for each in gradients[1:])


def test_every_ablation_changes_the_recipe():
    commands = re.findall(r"^ifformats train (recipe.*)", "".join(blocks("bash")), re.MULTILINE)
    recipes = {load_config(["preset=tiny", *shlex.split(command, comments=True)]).recipe for command in ["", *commands]}
    assert len(recipes) == len(commands) + 1 > 9


def test_links_lead_somewhere():
    for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), f"{page.name}: {target}"

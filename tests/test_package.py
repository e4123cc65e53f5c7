"""The package's shape: what imports what, and what an installed copy holds."""

import ast
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import ifformats

ROOT = Path(__file__).parents[1]
LAYERS = [
    {"errors", "checks", "files", "memory", "tables"},
    {"kernels"},
    {"formats", "quantizers"},
    {"recipe", "layers"},
    {"training"},
    {"eval", "ptq", "export", "reports", "profiler", "mac"},
    {"cli", "__init__", "__main__"},
]
LEVELS = {part: level for level, parts in enumerate(LAYERS) for part in parts}


def imports():
    """(part of the package, file, imported module) for every import statement."""
    for path in (*(ROOT / "ifformats").rglob("*.py"), *(ROOT / "kernels").glob("*.py")):
        parts = path.relative_to(ROOT).with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                for module in [node.module] if isinstance(node, ast.ImportFrom) else [name.name for name in node.names]:
                    yield parts[parts[0] == "ifformats"], path, module.split(".")


def test_imports_run_one_way():
    for part, path, (top, *below) in imports():
        if top == "ifformats" and below:
            assert LEVELS[below[0]] <= LEVELS[part], f"{path} imports ifformats.{below[0]}"
        assert top not in ("torchtitan", "hydra") or part == "training", f"{path} imports {top}"
        if part == "kernels":
            assert top in ("torch", "triton", "llvmlite", "numpy", "ifformats", *sys.stdlib_module_names), path
    assert not (ROOT / "kernels" / "__init__.py").exists()  # it would hide Hugging Face's package of that name


def test_the_library_loads_nothing_heavy():
    script = "import sys; from ifformats import *; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "torch" in loaded and not {"torchtitan", "hydra", "wandb", "datasets", "transformers", "llvmlite"} & set(
        loaded
    )
    assert set(ifformats.__all__) <= set(dir(ifformats))


def test_a_wheel_and_a_git_url_install_a_copy_that_trains(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for name in ("ifformats", "kernels", "configs", "recipes"):
        shutil.copytree(ROOT / name, source / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    for command in ("init", "add .", "-c user.name=test -c user.email=test@example.com commit -m test"):
        subprocess.run(["git", *command.split()], cwd=source, check=True, capture_output=True)

    def python(*arguments, **environment):
        return subprocess.check_output(
            [sys.executable, *arguments], cwd=tmp_path, env=os.environ | environment, text=True
        )

    python("-m", "build", "--no-isolation", "--outdir", "dist", source)  # an sdist, then a wheel from that
    python("-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation", "--no-compile", "--target", site,
           f"git+{source.as_uri()}")  # fmt: skip
    (wheel,) = (tmp_path / "dist").glob("*.whl")
    in_wheel = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info" not in name}
    assert in_wheel == {str(path.relative_to(site)) for path in (site / "ifformats").rglob("*") if path.is_file()}
    assert {
        "ifformats/kernels/gpu/quantize.py",
        "ifformats/recipes/if4.yaml",
        "ifformats/configs/train.yaml",
    } <= in_wheel

    assert str(site) in python("-c", "import ifformats.kernels.spec as s; print(s.__file__)", PYTHONPATH=str(site))
    arguments = ["train", "preset=tiny", "training.steps=2", "validation.interval=0", "run.dir=run"]
    python(site / "bin" / "ifformats", *arguments, PYTHONPATH=str(site))
    assert len((tmp_path / "run" / "metrics.jsonl").read_text().splitlines()) == 2

"""Every setting of a run. Hydra checks the YAML in `configs/` and the command line against these classes."""

from dataclasses import asdict, dataclass, field, fields
from typing import Any

from omegaconf import MISSING

from ifformats.errors import InputError
from ifformats.recipe import Recipe, load_recipe
from ifformats.training.data import DataConfig
from ifformats.training.hook_config import EvalConfig


@dataclass
class ModelConfig:
    dim: int = MISSING
    n_layers: int = MISSING
    n_heads: int = MISSING
    n_kv_heads: int | None = None  # None: as many as n_heads
    hidden_dim: int = MISSING
    vocab_size: int = MISSING
    rope_theta: float = 10000.0
    norm_eps: float = 1e-6
    init_std: float = 0.02

    @property
    def head_dim(self) -> int:
        return self.dim // self.n_heads

    @property
    def kv_heads(self) -> int:
        return self.n_heads if self.n_kv_heads is None else self.n_kv_heads

    def linear_names(self) -> list[str]:
        """The model's linear layers in order, known without building it."""
        attention = [f"attention.{name}" for name in ("qkv_linear.wq", "qkv_linear.wk", "qkv_linear.wv", "wo")]
        block = [*attention, "feed_forward.w1", "feed_forward.w2", "feed_forward.w3"]
        return [*(f"layers.{index}.{name}" for index in range(self.n_layers) for name in block), "lm_head"]


@dataclass
class TrainingConfig:
    steps: int = MISSING
    seq_len: int = MISSING
    global_batch_size: int = MISSING  # sequences a step, over all ranks
    micro_batch_size: int = MISSING  # the most sequences that a rank takes at once
    precision: str | None = None  # None: whichever is faster; see precision.py
    compile: bool | None = None  # None: on a GPU only
    activation_checkpoint: str = "none"
    max_skipped_steps: int = 5  # this many non-finite steps in a row stop the run


@dataclass
class OptimizerConfig:
    lr: float = MISSING
    beta1: float = 0.9
    beta2: float = 0.95
    eps: float = 1e-8
    weight_decay: float = 0.1
    max_grad_norm: float = 1.0


@dataclass
class ScheduleConfig:
    warmup_steps: int | None = None  # None: 1,000, or a tenth of a run of under 10,000 steps
    decay_ratio: float = 0.15
    min_lr_factor: float = 0.01


@dataclass
class ParallelismConfig:
    """The ranks left over after `replicate` × `tensor` shard the weights with FSDP2."""

    replicate: int = 1
    tensor: int = 1
    reshard: bool = False  # free each block's whole weights and gradients after every use
    timeout_minutes: int = 30  # how long a rank waits for the others


@dataclass
class ValidationConfig:
    interval: int = MISSING  # 0: never
    sequences: int = MISSING


@dataclass
class CheckpointConfig:
    interval: int = MISSING  # 0: only when the run ends or is stopped
    keep: int = 2  # 0: all


@dataclass
class DiagnosticsConfig:
    interval: int = 2000  # 0: never
    sequences: int = 1  # at most a micro-batch


@dataclass
class WandbConfig:
    project: str | None = None  # None: W&B is off
    entity: str | None = None
    group: str | None = None  # None: one that all runs share if they differ only in recipe and seed


@dataclass
class FolderConfig:
    dir: str | None = None  # None: a new folder under runs/
    allow_changes: bool = False
    print_interval: int = 10


@dataclass(kw_only=True)
class Settings:
    preset: str = MISSING
    seed: int = 0
    model: ModelConfig = field(default_factory=ModelConfig)
    data: DataConfig = field(default_factory=DataConfig)
    training: TrainingConfig = field(default_factory=TrainingConfig)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    schedule: ScheduleConfig = field(default_factory=ScheduleConfig)
    parallelism: ParallelismConfig = field(default_factory=ParallelismConfig)
    validation: ValidationConfig = field(default_factory=ValidationConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    diagnostics: DiagnosticsConfig = field(default_factory=DiagnosticsConfig)
    wandb: WandbConfig = field(default_factory=WandbConfig)
    run: FolderConfig = field(default_factory=FolderConfig)


@dataclass(kw_only=True)
class RunConfig(Settings):
    """The settings and the recipe, which checks its own keys and so stays out of Hydra."""

    recipe: Recipe

    @property
    def name(self) -> str:
        return f"{self.recipe.name}-seed{self.seed}"

    @property
    def warmup_steps(self) -> int:
        chosen = self.schedule.warmup_steps
        return min(1000, self.training.steps // 10) if chosen is None else chosen

    def to_dict(self) -> dict[str, Any]:
        settings = Settings(**{entry.name: getattr(self, entry.name) for entry in fields(Settings)})
        return {**asdict(settings), "recipe": self.recipe.to_dict()}

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> "RunConfig":
        """The inverse of `to_dict`. A setting newer than the saved run takes its default."""
        sections: dict[str, Any] = {entry.name: entry.type for entry in fields(Settings)}
        try:
            settings = {
                name: sections[name](**value) if isinstance(value, dict) else value
                for name, value in saved.items()
                if name != "recipe"
            }
        except (KeyError, TypeError) as error:
            raise InputError(f"the run has a setting unknown to this version ({error}); upgrade ifformats") from error
        return cls(**settings, recipe=load_recipe(saved["recipe"]))


def flatten(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """`{"a": {"b": 1}}` as `{"a.b": 1}`, the way keys are typed on the command line."""
    flat = {}
    for key, value in tree.items():
        flat.update(flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value})
    return flat

"""The schema of a pretraining config. scripts/pretrain/defaults.yaml documents each key."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from cdssl_plugin.config.augmentations import ViewConfig
from cdssl_plugin.config.types import (
    Accelerator,
    ArrayLayout,
    BaseConfig,
    ImageSize,
    LayerWidth,
    NonNegativeFloat,
    NonNegativeInt,
    PathString,
    PositiveFloat,
    PositiveFraction,
    PositiveInt,
    Probability,
    Seed,
    SizeRange,
    ValueRange,
)

IMAGE_FOLDER_DATASETS = ("custom", "imagenet100", "imagenet")
_DOWNLOADED_DATASETS = ("mnist", "cifar10", "cifar100", "stl10")
_DEFAULT_DOWNLOAD_DIRECTORY = "datasets"
_MUON_WEIGHT_DECAY = 0.1
_DEFAULT_WEIGHT_DECAY = 1e-6


class ToggleConfig(BaseConfig):
    """A feature that can be switched on or off."""

    enabled: bool


class RecipeConfig(BaseConfig):
    """The selected recipe, and the preset of loss weights that it uses."""

    name: str
    preset: str


class BackboneConfig(BaseConfig):
    """The encoder's architecture and initial weights."""

    name: PathString
    weights: PathString | None
    kwargs: dict[str, Any]
    small_stem: bool | None


class AdaptConfig(BaseConfig):
    """How pretrained weights are adapted to new images."""

    enabled: bool | None
    trained_share: PositiveFraction
    freeze_batchnorm: bool
    relative_lr: bool
    blend: Probability | None


class DistillationConfig(BaseConfig):
    """How a teacher is run, and what is kept of it."""

    teacher_size: ImageSize | None
    online: bool | None
    keep_projection: bool | None
    cache_dir: PathString | None


class DataConfig(BaseConfig):
    """Where the images and labels are, and how they are read and split."""

    dataset: Literal[
        "digits", "mnist", "cifar10", "cifar100", "stl10", "imagenet100", "imagenet", "custom"
    ]
    train_path: PathString | None
    val_path: PathString | None
    format: Literal["image_folder", "dali", "h5"]
    image_size: ImageSize | None
    image_size_range: SizeRange
    value_range: ValueRange | None
    layout: ArrayLayout | None = None
    labels_path: PathString | None = None
    file_column: str | None = None
    label_column: str | None = None
    group_column: str | None = None
    group_level: PositiveInt | None = None
    no_labels: bool
    fraction: PositiveFraction | Literal[-1] | None
    holdout: float = Field(gt=0, lt=1)
    holdout_by: Literal["group", "content", "position"]
    evaluate_on: Literal["test", "holdout"]
    skip_corrupt: bool
    memory_gb: NonNegativeFloat
    num_workers: NonNegativeInt | None

    @field_validator("train_path")
    @classmethod
    def _fill_download_directory(cls, train_path: str | None, info: ValidationInfo) -> str | None:
        if train_path is None and info.data.get("dataset") in _DOWNLOADED_DATASETS:
            return _DEFAULT_DOWNLOAD_DIRECTORY
        return train_path

    @model_validator(mode="after")
    def _check_exclusive_keys(self) -> Self:
        if self.dataset == "digits" and (path := self.train_path or self.val_path):
            raise ValueError(
                f"dataset=digits takes no train_path or val_path, got {path}; "
                "for your own images, use recipe=fast"
            )
        if self.group_column is not None and self.group_level is not None:
            raise ValueError(
                "expected one of group_column and group_level, "
                f"got group_column={self.group_column} and group_level={self.group_level}"
            )
        return self

    @property
    def is_builtin(self) -> bool:
        """Whether scikit-learn or torchvision provides the images and their official split."""
        return self.dataset not in IMAGE_FOLDER_DATASETS


class OptimizerConfig(BaseConfig):
    """The optimizer and the batch size per device."""

    name: Literal["adam", "adamw", "sgd", "lars", "muon"]
    batch_size: Annotated[int, Field(ge=2)]
    lr: PositiveFloat
    classifier_lr: NonNegativeFloat
    weight_decay: NonNegativeFloat | None
    kwargs: dict[str, Any]

    @field_validator("weight_decay")
    @classmethod
    def _fill_weight_decay(cls, weight_decay: float | None, info: ValidationInfo) -> float:
        if weight_decay is not None:
            return weight_decay
        return _MUON_WEIGHT_DECAY if info.data.get("name") == "muon" else _DEFAULT_WEIGHT_DECAY


class SchedulerConfig(BaseConfig):
    """The learning-rate schedule."""

    name: Literal["warmup_cosine", "step", "none"]
    warmup_epochs: NonNegativeFloat | None
    warmup_share: Probability
    warmup_start_lr: NonNegativeFloat
    min_lr: NonNegativeFloat
    lr_decay_steps: list[PositiveInt] | None

    @model_validator(mode="after")
    def _check_decay_steps(self) -> Self:
        if self.name == "step" and not self.lr_decay_steps:
            raise ValueError(
                f"name=step expects a list of epochs in lr_decay_steps, got {self.lr_decay_steps}"
            )
        return self

    def get_warmup_epochs(self, total_epochs: float) -> float:
        """Return the length of the warm-up, in epochs, for a run of `total_epochs`."""
        if self.warmup_epochs is None:
            return self.warmup_share * total_epochs
        return min(self.warmup_epochs, total_epochs)


class ProbeConfig(ToggleConfig):
    """The evaluation at the end of a run."""

    epochs: PositiveInt
    extended: bool


class KnnConfig(ToggleConfig):
    """The kNN classifier. `enabled` also evaluates it during training."""

    k: PositiveInt


class CheckpointConfig(ToggleConfig):
    """When and where checkpoints are saved."""

    dir: PathString
    frequency: PositiveInt
    min_seconds: NonNegativeFloat | None
    keep_prev: bool


class WandbConfig(ToggleConfig):
    """Logging to Weights & Biases."""

    project: str
    entity: str | None
    offline: bool


class PerformanceConfig(BaseConfig):
    """Options that change the speed of a training step."""

    disable_channel_last: bool
    compile: bool
    cuda_graph: bool


class Config(BaseConfig):
    """A complete pretraining config."""

    name: str
    method: str
    method_kwargs: dict[str, Any]
    seed: Seed
    output_dir: PathString | None
    recipe: RecipeConfig
    backbone: BackboneConfig
    adapt: AdaptConfig
    teacher: PathString | None
    distillation: DistillationConfig
    head: bool
    expander_dim: LayerWidth
    data: DataConfig
    augmentations: list[ViewConfig]
    optimizer: OptimizerConfig
    scheduler: SchedulerConfig
    probe: ProbeConfig
    knn_eval: KnnConfig
    checkpoint: CheckpointConfig
    auto_resume: ToggleConfig
    resume_from_checkpoint: PathString | None
    continue_from: PathString | None
    tensorboard: ToggleConfig
    wandb: WandbConfig
    performance: PerformanceConfig
    max_epochs: PositiveInt | None
    max_minutes: PositiveFloat | None
    max_steps: PositiveInt | None
    limit_train_batches: PositiveInt | PositiveFraction | None
    accumulate_grad_batches: PositiveInt
    accelerator: Accelerator
    devices: PositiveInt | Literal["auto", -1] | Annotated[list[int], Field(min_length=1)]
    num_nodes: PositiveInt
    precision: Literal["auto", "32", "32-true", "16", "16-mixed", "bf16", "bf16-mixed", 16, 32]
    sync_batchnorm: bool
    gradient_clip_val: PositiveFloat | None
    enable_progress_bar: bool

    @model_validator(mode="before")
    @classmethod
    def _drop_strategy(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Ignore the `strategy` of solo-learn's files and older runs. `devices` decides it."""
        values = dict(values)
        strategy = values.pop("strategy", "auto")
        if strategy not in ("auto", "ddp"):
            raise ValueError(f"expected strategy=auto or strategy=ddp, got {strategy}")
        return values

    @model_validator(mode="after")
    def _check_teacher(self) -> Self:
        if (self.teacher is not None) != (self.method == "distillation"):
            raise ValueError(
                "expected a teacher together with method=distillation, got "
                f"teacher={self.teacher} and method={self.method}"
            )
        if self.teacher is None and any(self.distillation.model_dump().values()):
            raise ValueError("the keys of `distillation` need a teacher, got teacher=None")
        return self

    @model_validator(mode="after")
    def _check_views_and_length(self) -> Self:
        if len(self.views) < 2 and self.teacher is None:
            raise ValueError(
                f"expected the num_crops of `augmentations` to sum to at least 2, "
                f"got {len(self.views)}"
            )
        statistics = [(view.mean, view.std) for view in self.augmentations]
        if any(entry != statistics[0] for entry in statistics):
            raise ValueError(
                f"expected the same mean and std in all `augmentations`, got {statistics}"
            )
        if not (self.max_epochs or self.max_minutes or self.max_steps):
            raise ValueError("one of max_epochs, max_minutes and max_steps is required")
        return self

    @property
    def views(self) -> list[ViewConfig]:
        """The entries of `augmentations`, each repeated `num_crops` times."""
        return [view for view in self.augmentations for _ in range(view.num_crops)]

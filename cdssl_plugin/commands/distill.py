"""The parts of a run that concern its teacher."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import normalize

from cdssl_plugin.commands.digests import compute_structure_digest, compute_weights_digest
from cdssl_plugin.config.identity import hash_settings
from cdssl_plugin.config.layers import ConfigLayers
from cdssl_plugin.config.schema import Config
from cdssl_plugin.data.dataset import ImageDataset
from cdssl_plugin.data.splits import Splits, hash_to_unit_interval
from cdssl_plugin.distillation.agreement import NeighborSearch, compute_neighbor_overlap
from cdssl_plugin.distillation.cache import EmbeddingCache
from cdssl_plugin.distillation.projection import MAX_REGRESSION_IMAGES, fit_projection
from cdssl_plugin.distillation.targets import TeacherTargets
from cdssl_plugin.distillation.teacher import Teacher, compute_embedding_dim
from cdssl_plugin.distillation.teacher_quality import MAX_SAMPLE_COUNT, is_teacher_better
from cdssl_plugin.errors import UserError
from cdssl_plugin.evaluation.features import extract_features
from cdssl_plugin.methods.base import forward_pooled_features
from cdssl_plugin.models.encoder import Encoder
from cdssl_plugin.utils.device import has_bfloat16

_CACHE_DIRECTORY_NAME = "teacher-embeddings"
_MAX_HOLDOUT_IMAGES = 1000
_MAX_BANK_IMAGES = 1000
_MIN_ONLINE_CPU_MINUTES = 30


@contextmanager
def suggest_offline_recipe(config: Config) -> Iterator[None]:
    """Name `recipe=fast` in an error from loading the weights that a distillation needs."""
    try:
        yield
    except UserError as error:
        if config.teacher is None or "recipe=fast" in str(error):
            raise
        raise UserError(
            f"{error}\nDistillation downloads its student and its teacher once. Without a network, "
            "recipe=fast trains from scratch."
        ) from None


def get_cache_root(config: Config) -> Path:
    """Return the directory that holds the cached embeddings of all teachers."""
    return Path(config.distillation.cache_dir or Path(config.checkpoint.dir, _CACHE_DIRECTORY_NAME))


def get_teacher_overrides(
    request: ConfigLayers, config: Config, teacher_encoder: Encoder, device: torch.device
) -> dict[str, object]:
    """Return the settings that follow from the teacher, so that the run stores them."""
    embedding_dim = compute_embedding_dim(teacher_encoder)
    for key in ("expander_dim", "method_kwargs.proj_output_dim"):
        if request.overrides.get(key, embedding_dim) != embedding_dim:
            raise UserError(
                f"{key}: expected the teacher's {embedding_dim} features, got "
                f"{request.overrides[key]}"
            )
    is_online = config.distillation.online
    if is_online is None:
        is_online = device.type == "cuda" or (config.max_minutes or 0) >= _MIN_ONLINE_CPU_MINUTES
    return {
        "method_kwargs.proj_output_dim": embedding_dim,
        "distillation.teacher_size": teacher_encoder.preprocessing.size,
        "distillation.online": is_online,
    }


class _TrainedFeatures(torch.nn.Module):
    """A backbone that returns the features which its head receives."""

    def __init__(self, backbone: torch.nn.Module) -> None:
        super().__init__()
        self.backbone = backbone

    def forward(self, inputs: Tensor) -> Tensor:
        return forward_pooled_features(self.backbone, inputs)


@dataclass(frozen=True, eq=False)
class DistillationSpec:
    """A run's teacher.

    Attributes:
        teacher: The teacher and its cache.
        teacher_digest: Identifies its weights, its structure and its preprocessing.
        neighbor_search: Compares students with the teacher. None if no image is held out.
    """

    teacher: Teacher
    teacher_digest: str
    neighbor_search: NeighborSearch | None

    @classmethod
    def create(
        cls, config: Config, teacher_encoder: Encoder, splits: Splits, device: torch.device
    ) -> tuple["DistillationSpec", Splits]:
        """Return the spec, and `splits` without the images that it holds out of training."""
        description = [compute_weights_digest(teacher_encoder), teacher_encoder.spec.to_dict()]
        if teacher_encoder.spec.is_custom:
            description.append(compute_structure_digest(teacher_encoder))
        digest = hash_settings(description)
        precision = "bf16" if has_bfloat16(device) else "fp32"
        cache = EmbeddingCache(get_cache_root(config) / f"{digest}-{precision}")

        holdout = splits.validation
        if holdout is None:
            fraction = min(config.data.holdout, _MAX_HOLDOUT_IMAGES / len(splits.train))
            is_held_out = hash_to_unit_interval(splits.train.group_ids) >= 1 - fraction
            holdout = splits.train.select(is_held_out) or None
            splits = replace(splits, train=splits.train.select(~is_held_out))
        search = None
        if holdout is not None:
            bank = splits.train.sample(_MAX_BANK_IMAGES)
            search = NeighborSearch(holdout.sample(_MAX_HOLDOUT_IMAGES), bank)
        return cls(Teacher(teacher_encoder, cache, device), digest, search), splits

    def build_targets(
        self, config: Config, student: Encoder, images: ImageDataset
    ) -> TeacherTargets:
        """Embed the training `images` with the teacher."""
        return TeacherTargets(
            self.teacher.extract_features(images).embeddings,
            student.preprocessing,
            self.teacher.encoder if config.distillation.online else None,
        )

    def fit_head(
        self, student: Encoder, images: ImageDataset, targets: TeacherTargets
    ) -> dict[str, Tensor]:
        """Return the state dict of a head that starts as the ridge regression to `targets`."""
        sample = replace(images, labels=torch.arange(len(images))).sample(MAX_REGRESSION_IMAGES)
        encoder = Encoder(_TrainedFeatures(student.backbone), student.spec)
        features, image_indices, _ = extract_features(encoder, sample, self.teacher.device)
        state_dict = fit_projection(features, targets.table[image_indices])
        return {f"projector.{key}": value for key, value in state_dict.items()}

    def approves(self, initial_student: Encoder, trained_student: Encoder) -> bool:
        """Return whether the teacher seems better than the student, which has moved toward it."""
        search = self.neighbor_search
        if search is None:
            return False
        device = self.teacher.device
        images = search.bank.sample(MAX_SAMPLE_COUNT)
        student_embeddings = extract_features(initial_student, images, device).embeddings
        teacher_embeddings = self.teacher.extract_features(images).embeddings
        if not is_teacher_better(student_embeddings, teacher_embeddings):
            return False
        teacher_neighbors = search.find_neighbors(self.teacher.extract_features)
        initial_overlap, trained_overlap = (
            compute_neighbor_overlap(
                search.find_encoder_neighbors(student, device), teacher_neighbors
            )
            for student in (initial_student, trained_student)
        )
        return bool(trained_overlap.mean() > initial_overlap.mean())

    def fit_final_projection(self, student: Encoder, images: ImageDataset) -> dict[str, Tensor]:
        """Return the linear layer from `student`'s embeddings to the teacher's, at length 1."""
        sample = images.sample(MAX_REGRESSION_IMAGES)
        targets = normalize(self.teacher.extract_features(sample).embeddings)
        sample = replace(sample, labels=torch.arange(len(sample)))
        features, image_indices, _ = extract_features(student, sample, self.teacher.device)
        return fit_projection(features, targets[image_indices])

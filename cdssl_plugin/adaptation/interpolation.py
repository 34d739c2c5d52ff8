"""Selection among pretrained weights, adapted weights and their interpolations (WiSE-FT)."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor, nn

from cdssl_plugin.checkpoint.io import Checkpoint
from cdssl_plugin.config.schema import Config
from cdssl_plugin.data.dataset import ImageDataset
from cdssl_plugin.data.splits import Splits
from cdssl_plugin.errors import UserError
from cdssl_plugin.evaluation.features import LabeledEmbeddings, extract_features
from cdssl_plugin.evaluation.knn import build_neighbor_mask
from cdssl_plugin.evaluation.metrics import SELECTION_METRICS, compute_correctness
from cdssl_plugin.models.encoder import Encoder
from cdssl_plugin.models.from_checkpoint import load_checkpoint_encoder

# Selection by validation accuracy.
CANDIDATE_ALPHAS = (0.5, 1.0)
_MAX_TRAIN_IMAGES = 3000
_MAX_VALIDATION_IMAGES = 2000
_MIN_GAIN_IN_STANDARD_ERRORS = 2

# Selection without labels.
_NEIGHBOR_SAMPLE_COUNT = 250
_NEIGHBOR_FRACTION = 0.04
_MIN_NEIGHBOR_OVERLAP = 0.85
_MAX_THUMBNAIL_SIZE = 112
_THUMBNAIL_ALPHAS = (1 / 8, 1 / 16, 1 / 32, 1 / 64, 1 / 128)
# Published weights already suit large images, so a large alpha gains less there and risks more.
_FULL_SIZE_ALPHAS = (1 / 32, 1 / 64, 1 / 128)


@dataclass(frozen=True)
class InterpolationResult:
    """The selected weights.

    Attributes:
        alpha: 0 for the initial weights, 1 for the trained weights.
        verdict: How the selected weights compare with the initial ones.
        summary: The same for the log and the report.
    """

    alpha: float
    verdict: Literal["better", "no different", "unknown"]
    summary: str

    def to_dict(self) -> dict[str, Any]:
        """Return the form that is stored in checkpoints and in results.json."""
        return {"blend": self.alpha, "verdict": self.verdict, "sentence": self.summary}


def interpolate_weights(initial: Encoder, trained: Encoder, alpha: float) -> Encoder:
    """Return an encoder with the weights `(1 - alpha) * initial + alpha * trained`."""
    initial_state_dict = initial.backbone.state_dict()
    interpolated = {
        key: initial_state_dict[key].lerp(value, alpha)
        for key, value in trained.backbone.state_dict().items()
        if value.is_floating_point()
    }
    return trained.with_weights(interpolated)


def _build_unvalidated_result(alpha: float, reason: str) -> InterpolationResult:
    summary = (
        f"With {reason}, it is unknown whether the result is better than the initial weights. "
        f"It lies {alpha:.0%} of the way from them to the trained weights."
    )
    return InterpolationResult(alpha, "unknown", summary)


@dataclass(frozen=True)
class WeightSelector:
    """Selects the final weights of an adaptation. It never reads the test split.

    Attributes:
        initial_encoder: Has the pretrained weights.
        precision: The training precision. With "bf16-mixed", features are computed in bfloat16.
        teacher_approves: In a distillation, judges the initial and the trained encoder without
            labels. It decides if there are no labels, or too few for a significant result.
    """

    initial_encoder: Encoder
    splits: Splits
    config: Config
    device: torch.device
    precision: str
    teacher_approves: Callable[[Encoder, Encoder], bool] | None = None

    def _extract_features(self, encoder: Encoder, images: ImageDataset) -> LabeledEmbeddings:
        if self.precision != "bf16-mixed":
            return extract_features(encoder, images, self.device)
        with torch.autocast(self.device.type, torch.bfloat16):
            return extract_features(encoder, images, self.device)

    def _select_alpha_by_neighbor_overlap(self, trained_encoder: Encoder) -> float:
        """Return the largest alpha at which the images keep most of their nearest neighbors.

        No constant is safe, because the distance to the trained weights depends on the network,
        the images and the number of steps.
        """
        images = self.splits.train.sample(_NEIGHBOR_SAMPLE_COUNT)

        def find_neighbors(encoder: Encoder) -> Tensor:
            embeddings = self._extract_features(encoder, images).embeddings
            return build_neighbor_mask(embeddings, math.ceil(_NEIGHBOR_FRACTION * len(embeddings)))

        initial_neighbors = find_neighbors(self.initial_encoder)
        is_thumbnail = self.initial_encoder.preprocessing.size <= _MAX_THUMBNAIL_SIZE
        for alpha in _THUMBNAIL_ALPHAS if is_thumbnail else _FULL_SIZE_ALPHAS:
            candidate = interpolate_weights(self.initial_encoder, trained_encoder, alpha)
            overlap = find_neighbors(candidate)[initial_neighbors].float().mean()
            if overlap >= _MIN_NEIGHBOR_OVERLAP:
                return alpha
        return 0

    def _select_by_teacher(self, trained_encoder: Encoder) -> InterpolationResult | None:
        if not (
            self.teacher_approves and self.teacher_approves(self.initial_encoder, trained_encoder)
        ):
            return None
        summary = (
            "No validation accuracy confirms a gain, but the trained weights are kept: the teacher "
            "groups these images more consistently than the initial weights, and the student now "
            "finds more of its neighbors."
        )
        return InterpolationResult(1.0, "unknown", summary)

    def _select_by_accuracy(
        self, trained_encoder: Encoder, validation: ImageDataset
    ) -> InterpolationResult:
        """Accept only weights that gain significantly on average, and lose in no metric."""
        train_images = self.splits.train.sample(_MAX_TRAIN_IMAGES, labeled=True)
        validation_images = validation.sample(_MAX_VALIDATION_IMAGES)

        def compute_scores(encoder: Encoder) -> Tensor:
            """Return each image's correctness in percent, with the shape (metrics, images)."""
            train = self._extract_features(encoder, train_images)
            queries = self._extract_features(encoder, validation_images)
            correct = compute_correctness(
                [(train, queries)], self.splits.num_classes, self.config, self.device
            )
            return 100 * torch.stack([correct[name] for name in SELECTION_METRICS])

        initial_scores = compute_scores(self.initial_encoder)
        gains = {}
        mean_differences = {}
        for alpha in CANDIDATE_ALPHAS:
            candidate = interpolate_weights(self.initial_encoder, trained_encoder, alpha)
            differences = compute_scores(candidate) - initial_scores
            standard_error = differences.mean(dim=0).std() / math.sqrt(differences.shape[1])
            is_significant = differences.mean() > _MIN_GAIN_IN_STANDARD_ERRORS * standard_error
            mean_differences[alpha] = differences.mean().item()
            if is_significant and differences.mean(dim=1).min() >= 0:
                gains[alpha] = mean_differences[alpha]

        prefix = f"On {len(validation_images):,} validation images"
        if not gains:
            if mean_differences[1.0] > 0 and (result := self._select_by_teacher(trained_encoder)):
                return result
            summary = (
                f"{prefix} no candidate was significantly better, so the result is no different: "
                "the initial weights are kept."
            )
            return InterpolationResult(0, "no different", summary)
        alpha = max(gains, key=gains.__getitem__)
        summary = (
            f"{prefix} the result is better than the initial weights, by {gains[alpha]:.1f} "
            f"points. It lies {alpha:.0%} of the way from them to the trained weights."
        )
        return InterpolationResult(alpha, "better", summary)

    def select_interpolation(self, trained_encoder: Encoder) -> InterpolationResult:
        """Select alpha: from `adapt.blend`, by validation accuracy, or by neighbor overlap."""
        if self.config.adapt.blend is not None:
            return _build_unvalidated_result(self.config.adapt.blend, "adapt.blend given")
        validation = self.splits.validation
        if validation is not None and len(validation) >= 2:
            return self._select_by_accuracy(trained_encoder, validation)
        if self.teacher_approves is None:
            alpha = self._select_alpha_by_neighbor_overlap(trained_encoder)
            return _build_unvalidated_result(alpha, "no validation labels")
        summary = (
            "Without labels, nothing shows that the teacher is better on these images, so the "
            "initial weights are kept. adapt.blend=1 selects the trained weights."
        )
        return self._select_by_teacher(trained_encoder) or InterpolationResult(
            0, "unknown", summary
        )

    def save_selected_weights(self, checkpoint: Checkpoint, module: nn.Module | None) -> Checkpoint:
        """Make the selected weights those of `checkpoint`, unless they already are.

        The trained weights stay in the metadata, so that another `adapt.blend` needs no training.

        Args:
            checkpoint: Of the finished run.
            module: The architecture, if it is a custom module.
        """
        metadata = checkpoint.metadata
        stored_alpha = checkpoint.config.adapt.blend
        if not metadata.awaits_selection and stored_alpha == self.config.adapt.blend:
            return checkpoint
        trained_encoder = load_checkpoint_encoder(checkpoint, module)
        if metadata.trained_state_dict is not None:
            trained_encoder = trained_encoder.with_weights(metadata.trained_state_dict)
        elif not metadata.awaits_selection:
            raise UserError(
                f"adapt.blend: stored {stored_alpha}, requested {self.config.adapt.blend}, but "
                f"{checkpoint.path} has format {checkpoint.version}, which did not keep the "
                "trained weights. Choose another output_dir to train again"
            )
        result = self.select_interpolation(trained_encoder)
        selected = interpolate_weights(self.initial_encoder, trained_encoder, result.alpha)
        state_dict = trained_encoder.backbone.state_dict()
        metadata = replace(
            metadata,
            config={**metadata.config, "adapt": self.config.adapt.model_dump()},
            trained_state_dict={key: state_dict[key] for key in metadata.initial_state_dict or ()},
            adaptation=result.to_dict(),
            projection=None,  # It was fitted to other weights.
        )
        return checkpoint.save_updated(metadata, selected.backbone.state_dict())

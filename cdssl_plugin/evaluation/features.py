"""Feature extraction, standardization and fold assignment."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cdssl_plugin.data.dataset import ImageDataset
from cdssl_plugin.evaluation.runtime import track_progress
from cdssl_plugin.models.encoder import Encoder

_MIN_RELATIVE_STD = 1e-3


class LabeledEmbeddings(NamedTuple):
    """Embeddings of n images.

    Attributes:
        embeddings: Shape (n, features), on any device. The probes run on that device.
        labels: Class indices of shape (n,), on the CPU.
        group_ids: Shape (n,), on the CPU. Images with equal ids always share a fold.
    """

    embeddings: Tensor
    labels: Tensor
    group_ids: Tensor

    @classmethod
    def concatenate(cls, parts: Sequence["LabeledEmbeddings"]) -> "LabeledEmbeddings":
        """Join the rows of `parts`, in order."""
        return cls(*(torch.cat(columns) for columns in zip(*parts, strict=True)))

    def select(self, index: Tensor) -> "LabeledEmbeddings":
        """Return the rows given by `index`, a boolean mask or a tensor of indices."""
        return LabeledEmbeddings(self.embeddings[index], self.labels[index], self.group_ids[index])

    def to(self, device: torch.device) -> "LabeledEmbeddings":
        """Move the embeddings to `device`."""
        return self._replace(embeddings=self.embeddings.to(device))


def extract_features(
    encoder: Encoder, images: ImageDataset, device: torch.device
) -> LabeledEmbeddings:
    """Embed the unaugmented `images` on `device`, and return the embeddings on the CPU.

    Images that have become unreadable are omitted if `data.skip_corrupt` allows it.
    """
    indices = []

    def iterate_readable_images() -> Iterator[np.ndarray]:
        for index, image in enumerate(
            track_progress(images.iterate_eval_images(), len(images), "Embedding")
        ):
            if image is not None:
                indices.append(index)
                yield image

    embeddings = encoder.embed_preprocessed(iterate_readable_images(), len(images), device)
    return LabeledEmbeddings(embeddings, images.labels[indices], images.group_ids[indices])


def standardize_features_(train: Tensor, test: Tensor) -> None:
    """Standardize `train` (n, d) and `test` (m, d) in place, by the statistics of `train`."""
    mean = train.mean(dim=0)
    train.sub_(mean)
    std = torch.linalg.vector_norm(train, dim=0) / len(train) ** 0.5
    # The floor keeps the noise of a nearly constant feature small.
    std.clamp_(min=_MIN_RELATIVE_STD * std.mean().item() + 1e-12)
    train.div_(std)
    test.sub_(mean).div_(std)


def assign_folds(data: LabeledEmbeddings, fold_count: int) -> Tensor:
    """Return each row's fold index, keeping groups whole and spreading each class over the folds.

    With fewer than `fold_count` groups, only the lowest fold indices occur.
    """
    groups, group_indices = data.group_ids.unique(return_inverse=True)
    group_labels = torch.zeros(len(groups), dtype=torch.long)
    group_labels.scatter_reduce_(0, group_indices, data.labels, "amax")
    group_ranks = group_labels.argsort(stable=True).argsort()
    return group_ranks[group_indices] % fold_count

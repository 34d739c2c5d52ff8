"""How closely a student follows its teacher, and what each costs."""

import time
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from cdssl_plugin.data.dataset import ImageDataset
from cdssl_plugin.evaluation.features import extract_features
from cdssl_plugin.evaluation.metrics import FeatureExtractor
from cdssl_plugin.models.encoder import Encoder, get_inference_batch_size

NEIGHBOR_COUNT = 10
_MAX_TIMED_BATCH_COUNT = 20
_TIMED_SECONDS = 0.25


@dataclass(frozen=True, eq=False)
class NeighborSearch:
    """A search that needs no labels.

    Attributes:
        queries: Images that the student does not train on.
        bank: The training images among which their neighbors are searched.
    """

    queries: ImageDataset
    bank: ImageDataset

    def find_neighbors(self, extract: FeatureExtractor) -> Tensor:
        """Return the indices into `bank` that are nearest by cosine, of shape (queries, k)."""
        queries = normalize(extract(self.queries).embeddings)
        bank = normalize(extract(self.bank).embeddings)
        return (queries @ bank.T).topk(min(NEIGHBOR_COUNT, len(bank))).indices

    def find_encoder_neighbors(self, encoder: Encoder, device: torch.device) -> Tensor:
        """Return the result of `find_neighbors` for the embeddings of `encoder`."""
        return self.find_neighbors(lambda images: extract_features(encoder, images, device))


def compute_neighbor_overlap(neighbors: Tensor, teacher_neighbors: Tensor) -> Tensor:
    """Return for each query the fraction of `teacher_neighbors` (n, k) that `neighbors` has."""
    return (teacher_neighbors[:, :, None] == neighbors[:, None]).any(dim=2).double().mean(dim=1)


def count_parameters(encoder: Encoder) -> int:
    return sum(parameter.numel() for parameter in encoder.backbone.parameters())


def measure_images_per_second(encoder: Encoder, device: torch.device) -> float:
    """Return the speed of `encoder.embed` on images that are already decoded and resized."""
    size = encoder.preprocessing.size
    batch_size = get_inference_batch_size(size, device)
    shape = (size, size, encoder.preprocessing.channels)
    image = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)

    def measure_seconds(image_count: int) -> float:
        start_time = time.perf_counter()
        encoder.embed_preprocessed([image] * image_count, image_count, device)
        return time.perf_counter() - start_time

    # The first call warms up, and sizes the second.
    batch_count = round(_TIMED_SECONDS / measure_seconds(batch_size))
    image_count = batch_size * min(max(2, batch_count), _MAX_TIMED_BATCH_COUNT)
    return image_count / measure_seconds(image_count)

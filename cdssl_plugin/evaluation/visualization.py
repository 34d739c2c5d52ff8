"""The data behind the report's nearest-neighbor grid and UMAP plot."""

import importlib.util
import warnings

import numpy as np
import torch
from torch.nn.functional import normalize

from cdssl_plugin.data.dataset import ImageDataset
from cdssl_plugin.data.splits import Splits
from cdssl_plugin.evaluation.features import extract_features
from cdssl_plugin.models.encoder import Encoder

_MIN_IMAGES = 200
_MAX_IMAGES = 2000
_MAX_PIXELS = 2**24
_QUERY_COUNT = 6
_NEIGHBOR_COUNT = 8
_UMAP_NEIGHBOR_COUNT = 15


def find_nearest_neighbors(
    encoder: Encoder, images: ImageDataset, device: torch.device
) -> list[list[np.ndarray]]:
    """Return up to 6 rows of HWC images: a query, then its 8 nearest neighbors by cosine.

    The search covers up to 2,000 of `images`, and fewer if they are large.
    """
    max_count = min(_MAX_IMAGES, max(_MIN_IMAGES, _MAX_PIXELS // encoder.preprocessing.size**2))
    candidates = [
        image for image in images.sample(max_count).iterate_eval_images() if image is not None
    ]
    count = len(candidates)
    embeddings = normalize(encoder.embed_preprocessed(candidates, count, device))
    queries = torch.linspace(0, count - 1, min(_QUERY_COUNT, count)).long()
    similarities = embeddings[queries] @ embeddings.T
    similarities.scatter_(1, queries[:, None], torch.inf)  # the query precedes its duplicates
    nearest = similarities.topk(min(1 + _NEIGHBOR_COUNT, count)).indices
    return [[candidates[index] for index in row] for row in nearest.tolist()]


def compute_umap_points(
    encoder: Encoder, splits: Splits, device: torch.device
) -> list[list[float]]:
    """Return [x, y, label] for up to 2,000 images (Figure 3).

    The list is empty if umap-learn is not installed, or if there are at most 15 images.
    """
    images = (splits.test or splits.train).sample(_MAX_IMAGES)
    if importlib.util.find_spec("umap") is None or len(images) <= _UMAP_NEIGHBOR_COUNT:
        return []
    features = extract_features(encoder, images, device)
    thread_count = torch.get_num_threads()
    try:
        with warnings.catch_warnings(action="ignore"):
            from umap import UMAP

            reducer = UMAP(n_neighbors=_UMAP_NEIGHBOR_COUNT, metric="cosine", random_state=0)
            points = reducer.fit_transform(features.embeddings.numpy())
    finally:
        torch.set_num_threads(thread_count)  # numba shares OpenMP with torch, and takes every core
    return [
        [round(x, 3), round(y, 3), label]
        for (x, y), label in zip(points.tolist(), features.labels.tolist(), strict=True)
    ]

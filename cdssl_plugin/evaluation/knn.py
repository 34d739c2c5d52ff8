"""Classifiers that need no training: weighted kNN and the few-shot nearest class mean."""

import torch
from lightly.utils.benchmarking import knn_predict
from torch import Tensor
from torch.nn.functional import normalize
from torch.nn.utils.rnn import pad_sequence

from cdssl_plugin.evaluation.features import LabeledEmbeddings
from cdssl_plugin.evaluation.runtime import limit_threads, track_progress

_DRAW_COUNT = 10
_MIN_CHUNK_SIZE = 16
_CPU_CHUNK_ELEMENTS = 2**23
_GPU_CHUNK_ELEMENTS = 2**26


def evaluate_knn(
    train: LabeledEmbeddings,
    test: LabeledEmbeddings,
    num_classes: int,
    k: int,
    chunk_size: int | None = None,
) -> Tensor:
    """Classify `test` with lightly's weighted cosine kNN, on the device of the embeddings.

    Args:
        train: The feature bank.
        test: The m queries.
        num_classes: The number of classes.
        k: The number of neighbors. It is capped at the size of the feature bank.
        chunk_size: Queries per operation. By default, as many as bound each intermediate tensor
            to 32 MB on a CPU and 256 MB on a GPU.

    Returns:
        A CPU tensor of shape (m,), which is 1 where the prediction is correct and 0 elsewhere.
    """
    device = train.embeddings.device
    k = min(k, len(train.labels))
    if chunk_size is None:
        max_elements = _CPU_CHUNK_ELEMENTS if device.type == "cpu" else _GPU_CHUNK_ELEMENTS
        chunk_size = max(_MIN_CHUNK_SIZE, max_elements // max(len(train.labels), k * num_classes))
    with limit_threads(train.embeddings.numel()):
        feature_bank = normalize(train.embeddings).T
        bank_labels = train.labels.to(device)
        predictions = torch.empty_like(test.labels, device=device)
        starts = range(0, len(predictions), chunk_size)
        for start in track_progress(starts, len(starts), "kNN"):
            queries = normalize(test.embeddings[start : start + chunk_size])
            ranking = knn_predict(queries, feature_bank, bank_labels, num_classes, k)
            predictions[start : start + chunk_size] = ranking[:, 0]
    return (predictions.cpu() == test.labels).double()


def build_neighbor_mask(embeddings: Tensor, count: int) -> Tensor:
    """Return an (n, n) mask whose row i marks its `count` nearest neighbors by centered cosine."""
    unit_vectors = normalize(embeddings - embeddings.mean(dim=0))
    similarities = (unit_vectors @ unit_vectors.T).fill_diagonal_(-torch.inf)
    indices = similarities.topk(count).indices
    return torch.zeros_like(similarities, dtype=torch.bool).scatter_(1, indices, True)


def sample_per_class(labels: Tensor, count: int) -> list[Tensor]:
    """Draw up to `count` row indices of each class that occurs in `labels`, 10 times, seeded.

    Returns:
        For each draw, indices of shape (classes, at most `count`), padded with -1.
    """
    generator = torch.Generator().manual_seed(0)
    class_sizes = labels.unique(return_counts=True)[1].tolist()
    class_rows = labels.argsort(stable=True).split(class_sizes)
    draws = []
    for _ in range(_DRAW_COUNT):
        samples = [
            rows[torch.randperm(len(rows), generator=generator)[:count]] for rows in class_rows
        ]
        draws.append(pad_sequence(samples, batch_first=True, padding_value=-1))
    return draws


def evaluate_few_shot(train: LabeledEmbeddings, test: LabeledEmbeddings, shots: int = 10) -> Tensor:
    """Classify `test` by the nearest class mean in cosine, from `shots` labels per class.

    Returns:
        A CPU tensor of shape (m,): the fraction of 10 draws in which each prediction is correct.
    """
    classes = train.labels.unique()
    correct = []
    with limit_threads(test.embeddings.numel()):
        for indices in sample_per_class(train.labels, shots):
            indices = indices.to(train.embeddings.device)
            examples = normalize(train.embeddings[indices], dim=2) * (indices >= 0)[..., None]
            class_means = normalize(examples.sum(dim=1))
            nearest = (test.embeddings @ class_means.T).argmax(dim=1)
            correct.append(classes[nearest.cpu()] == test.labels)
        return torch.stack(correct).double().mean(dim=0)

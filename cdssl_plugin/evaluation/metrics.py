"""All metrics of one encoder. Accuracies are in percent."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cdssl_plugin.augmentations.multi_view import MultiViewAugmentation
from cdssl_plugin.config.schema import Config
from cdssl_plugin.data.batches import BatchDataset
from cdssl_plugin.data.dataset import ImageDataset
from cdssl_plugin.data.splits import Splits, compute_dataset_digest
from cdssl_plugin.errors import UserError
from cdssl_plugin.evaluation.class_balance import (
    compute_balanced_accuracy,
    compute_majority_accuracy,
    is_imbalanced,
)
from cdssl_plugin.evaluation.embedding_metrics import compute_mean_correlations
from cdssl_plugin.evaluation.features import LabeledEmbeddings, assign_folds, extract_features
from cdssl_plugin.evaluation.knn import evaluate_few_shot, evaluate_knn
from cdssl_plugin.evaluation.linear_probe import predict_linear_probe
from cdssl_plugin.evaluation.mlp_probe import predict_mlp_probe
from cdssl_plugin.evaluation.runtime import limit_threads
from cdssl_plugin.loss.rank import compute_rankme
from cdssl_plugin.models.encoder import Encoder
from cdssl_plugin.utils.logging import logger

Metrics = dict[str, Any]
FeatureExtractor = Callable[[ImageDataset], LabeledEmbeddings]
Task = tuple[LabeledEmbeddings, LabeledEmbeddings]
"""The embeddings that a classifier is fitted to, and those that it is scored on."""

ACCURACY_METRICS = ("linear_top1", "linear_top5", "knn_top1", "few_shot_top1")
SELECTION_METRICS = ("linear_top1", "knn_top1", "few_shot_top1")
"""The metrics that a hyperparameter search or an adaptation maximizes."""
NO_LABELS_MESSAGE = (
    "the probes need labels: pass data.train_path=DIR, with a subdirectory for each class"
)
_TOP_K = 5
_FOLD_COUNT = 5
_MIN_RANKME_IMAGES = 256
_MAX_RANKME_IMAGES = 10_000
_SUBSET_TRAIN_IMAGES = 10_000
_SUBSET_TEST_IMAGES = 2_000
_RETRIEVAL_BATCH_SIZE = 250
_RETRIEVAL_SEED = 2**32  # above every valid config.seed, so no training batch has these views


def _compute_percent(correct: Tensor) -> float:
    return 100 * correct.double().mean().item()


def build_cross_validation_tasks(data: LabeledEmbeddings) -> list[Task]:
    """Return a task for each of up to 5 folds, so that every row of `data` is scored once."""
    folds = assign_folds(data, _FOLD_COUNT)
    fold_indices = folds.unique()
    if len(fold_indices) < 2:
        raise UserError(
            "cross-validation needs labeled images from at least 2 groups, but the "
            f"{len(folds)} labeled image(s) form 1 group. Label more images, or pass data.val_path"
        )
    return [(data.select(folds != index), data.select(folds == index)) for index in fold_indices]


def _get_extractor(encoder: Encoder, device: torch.device) -> FeatureExtractor:
    return lambda images: extract_features(encoder, images, device)


def _extract_tasks(
    extract: FeatureExtractor,
    splits: Splits,
    device: torch.device,
    max_train_images: int | None = None,
    max_test_images: int | None = None,
) -> list[Task]:
    """Embed the labeled images of `splits`, and return them as tasks on `device`."""
    if splits.test is None:
        raise UserError(NO_LABELS_MESSAGE)
    test = extract(splits.test.sample(max_test_images)).to(device)
    if splits.cross_validated:
        return build_cross_validation_tasks(test)
    train_images = splits.trainval.sample(max_train_images, labeled=True)
    return [(extract(train_images).to(device), test)]


def _predict_topk_correct(
    train: LabeledEmbeddings, test: LabeledEmbeddings, num_classes: int, epochs: int
) -> Tensor:
    """Return a mask (images, up to 5) of the true class among the linear probe's top classes."""
    logits = predict_linear_probe(train, test.embeddings, num_classes, epochs)
    return logits.topk(min(_TOP_K, num_classes)).indices.cpu() == test.labels[:, None]


def compute_correctness(
    tasks: Sequence[Task],
    num_classes: int,
    config: Config,
    device: torch.device,
    *,
    mlp: bool = False,
) -> dict[str, Tensor]:
    """Fit and score every classifier on each of `tasks`.

    Args:
        tasks: Pairs of training and test embeddings.
        num_classes: The number of classes.
        config: Provides `probe.epochs` and `knn_eval.k`.
        device: The device that the classifiers run on.
        mlp: Whether to include the MLP probe.

    Returns:
        For each accuracy metric, a CPU tensor of shape (test images,) with values from 0 to 1,
        whose mean is the accuracy.
    """
    correctness: dict[str, list[Tensor]] = defaultdict(list)
    for train, test in tasks:
        train = train.to(device)
        test = test.to(device)
        topk_correct = _predict_topk_correct(train, test, num_classes, config.probe.epochs)
        correctness["linear_top1"].append(topk_correct[:, 0])
        if num_classes > _TOP_K:
            correctness["linear_top5"].append(topk_correct.any(dim=1))
        correctness["knn_top1"].append(evaluate_knn(train, test, num_classes, config.knn_eval.k))
        correctness["few_shot_top1"].append(evaluate_few_shot(train, test))
        if mlp:
            logits = predict_mlp_probe(train, test.embeddings, num_classes, config.probe.epochs)
            correctness["mlp_top1"].append(logits.argmax(dim=1).cpu() == test.labels)
    return {name: torch.cat(parts).double() for name, parts in correctness.items()}


def _compute_subset_rankme(embeddings: Tensor) -> float:
    stride = math.ceil(len(embeddings) / _MAX_RANKME_IMAGES)
    with limit_threads():  # the eigenvalue solver makes one small operation for each feature
        return compute_rankme(embeddings[::stride])


def compute_metrics(
    encoder: Encoder, splits: Splits, config: Config, device: torch.device
) -> Metrics:
    """Compute the accuracies, the majority baseline and RankMe of `encoder`.

    Args:
        encoder: The encoder to evaluate. It is not modified.
        splits: The probes are fitted to `splits.trainval` and scored on `splits.test`.
        config: Provides the sections `probe` and `knn_eval`.
        device: The device that embeds the images and runs the probes.

    Returns:
        The metrics by name. Those of `ACCURACY_METRICS` are None if the data cannot give them.
    """
    return compute_feature_metrics(_get_extractor(encoder, device), splits, config, device)


def compute_feature_metrics(
    extract: FeatureExtractor, splits: Splits, config: Config, device: torch.device
) -> Metrics:
    """Compute the metrics of `compute_metrics` from the embeddings that `extract` returns."""
    metrics: Metrics = dict.fromkeys(ACCURACY_METRICS)
    if splits.test is None:
        unlabeled = extract(splits.train.sample(_MAX_RANKME_IMAGES))
        return {**metrics, "rankme": _compute_subset_rankme(unlabeled.embeddings)}

    logger.info(
        f"Scoring {len(splits.test):,} images in {splits.num_classes:,} classes on {device}"
    )
    tasks = _extract_tasks(extract, splits, device)
    correctness = compute_correctness(
        tasks, splits.num_classes, config, device, mlp=config.probe.extended
    )
    metrics.update({name: _compute_percent(correct) for name, correct in correctness.items()})

    scored = LabeledEmbeddings.concatenate([test for _, test in tasks])
    metrics["majority_top1"] = compute_majority_accuracy(scored.labels)
    if is_imbalanced(torch.cat([part.labels for part in tasks[0]]), scored.labels):
        metrics["balanced_accuracy"] = compute_balanced_accuracy(
            correctness["linear_top1"], scored.labels
        )
        metrics["majority_balanced_accuracy"] = 100 / len(scored.labels.unique())

    # The number of rows bounds the rank, so a small test split is extended by the training rows.
    has_enough_rows = len(scored.labels) >= _MIN_RANKME_IMAGES
    ranked = scored if has_enough_rows else LabeledEmbeddings.concatenate(tasks[0])
    metrics["rankme"] = _compute_subset_rankme(ranked.embeddings)
    if config.probe.extended:
        sample_correlation, feature_correlation = compute_mean_correlations(scored)
        metrics["sample_correlation"] = sample_correlation
        metrics["feature_correlation"] = feature_correlation
    return metrics


def describe_protocol(splits: Splits, config: Config) -> dict[str, Any]:
    """Describe how `compute_metrics` scores. Metrics are comparable only under equal protocols."""
    return {
        "probe": {
            **config.probe.model_dump(),
            "linear": "full-batch logistic regression",
            "mlp": "one hidden layer, AdamW",
            "rate_and_decay": "weight decay selected on held-out groups of training images",
        },
        "knn_k": config.knn_eval.k,
        "side": "test" if config.data.evaluate_on == "test" else "validation",
        "cross_validated": splits.cross_validated,
        "scored_images": len(splits.test or ()),
        "scored_on": splits.test and compute_dataset_digest(splits.test),
    }


def compute_subset_knn_top1(
    encoder: Encoder, splits: Splits, config: Config, device: torch.device
) -> float:
    """Return the kNN accuracy on a fixed subset, which is cheap enough to monitor training."""
    tasks = _extract_tasks(
        _get_extractor(encoder, device), splits, device, _SUBSET_TRAIN_IMAGES, _SUBSET_TEST_IMAGES
    )
    correct = [
        evaluate_knn(train, test, splits.num_classes, config.knn_eval.k) for train, test in tasks
    ]
    return _compute_percent(torch.cat(correct))


def compute_linear_top1(
    encoder: Encoder, splits: Splits, config: Config, device: torch.device
) -> float:
    """Return the top-1 accuracy of the linear probe alone."""
    correct = [
        _predict_topk_correct(train, test, splits.num_classes, config.probe.epochs)[:, 0]
        for train, test in _extract_tasks(_get_extractor(encoder, device), splits, device)
    ]
    return _compute_percent(torch.cat(correct))


def compute_view_retrieval_accuracy(
    encoder: Encoder, images: ImageDataset, config: Config, device: torch.device
) -> float:
    """Return how often a view's nearest neighbor is the other view of its image, in percent.

    This needs no labels. It uses up to 2,000 of `images` and the first two views of `config`.
    """
    batch_size = min(len(images), _RETRIEVAL_BATCH_SIZE)
    batch_count = min(len(images), _SUBSET_TEST_IMAGES) // batch_size
    image_count = batch_size * batch_count
    image_size = encoder.preprocessing.size
    augmentation = MultiViewAugmentation([(view, image_size) for view in config.views[:2]])
    batches = BatchDataset(images, augmentation, batch_size, batch_count, seed=_RETRIEVAL_SEED)

    def iterate_views() -> Iterator[np.ndarray]:
        for batch_index in range(batch_count):
            for views in augmentation.apply_params(batches.get_batch(batch_index)):
                yield from views.permute(0, 2, 3, 1).numpy()

    embeddings = encoder.embed_preprocessed(iterate_views(), 2 * image_count, device).to(device)
    embeddings = embeddings.view(batch_count, 2, batch_size, -1)
    first_views = embeddings[:, 0].flatten(0, 1)
    second_views = embeddings[:, 1].flatten(0, 1)
    mean = first_views.mean(dim=0)
    image_indices = torch.arange(image_count)
    bank = LabeledEmbeddings(first_views - mean, image_indices, image_indices)
    queries = LabeledEmbeddings(second_views - mean, image_indices, image_indices)
    return _compute_percent(evaluate_knn(bank, queries, image_count, k=1))

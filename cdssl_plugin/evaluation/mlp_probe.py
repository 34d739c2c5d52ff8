"""The nonlinear probe: an MLP with one hidden layer."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from cdssl_plugin.evaluation.features import LabeledEmbeddings, standardize_features_
from cdssl_plugin.evaluation.runtime import limit_threads, track_progress
from cdssl_plugin.utils.device import has_bfloat16
from cdssl_plugin.utils.seeding import fork_rng_with_seed

HIDDEN_DIM = 512
_MIN_BATCHES_PER_EPOCH = 5
_MAX_BATCH_SIZE = 2048
_LEARNING_RATE = 0.035
"""For one input feature. It is divided by the square root of the number of features."""
_WEIGHT_DECAY = 1.0
_LABEL_SMOOTHING = 0.1
_WARMUP_FRACTION = 0.1


def _build_mlp(feature_count: int, num_classes: int) -> nn.Sequential:
    with fork_rng_with_seed(0):
        hidden = nn.Linear(feature_count, HIDDEN_DIM)
        output = nn.Linear(HIDDEN_DIM, num_classes)
    nn.init.zeros_(output.weight)
    nn.init.zeros_(output.bias)
    return nn.Sequential(hidden, nn.ReLU(inplace=True), output)


@torch.enable_grad()
def _fit_mlp(features: Tensor, labels: Tensor, num_classes: int, epochs: int) -> nn.Module:
    row_count, feature_count = features.shape
    device = features.device
    model = _build_mlp(feature_count, num_classes).to(device)
    batch_count = max(
        min(_MIN_BATCHES_PER_EPOCH, row_count), math.ceil(row_count / _MAX_BATCH_SIZE)
    )
    step_count = epochs * batch_count
    optimizer = torch.optim.AdamW(
        model.parameters(),
        lr=_LEARNING_RATE / feature_count**0.5,
        weight_decay=_WEIGHT_DECAY,
        fused=True,
    )
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer,
        lambda step: min((step + 1) / (_WARMUP_FRACTION * step_count), 1 - step / step_count),
    )
    generator = torch.Generator().manual_seed(0)
    use_bfloat16 = has_bfloat16(device)
    if use_bfloat16:
        features = features.bfloat16()
    for _ in track_progress(range(epochs), epochs, "MLP probe"):
        order = torch.randperm(row_count, generator=generator).to(device)
        for rows in order.tensor_split(batch_count):
            with torch.autocast(device.type, torch.bfloat16, enabled=use_bfloat16):
                logits = model(features.index_select(0, rows))
            loss = cross_entropy(logits.float(), labels[rows], label_smoothing=_LABEL_SMOOTHING)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            scheduler.step()
    return model


@torch.no_grad()
def predict_mlp_probe(
    train: LabeledEmbeddings, test: Tensor, num_classes: int, epochs: int
) -> Tensor:
    """Train the MLP probe (Table 4) on the device of the embeddings, and classify `test`.

    Args:
        train: The labeled embeddings, of shape (n, features).
        test: Embeddings of shape (m, features).
        num_classes: The number of classes.
        epochs: The number of passes over `train`.

    Returns:
        Logits of shape (m, num_classes).
    """
    with limit_threads(train.embeddings.numel()):
        features = train.embeddings.clone()
        test = test.clone()
        standardize_features_(features, test)
        model = _fit_mlp(features, train.labels.to(features.device), num_classes, epochs)
        # A feature that is nearly constant in `train` can be huge in `test`, and would reach the
        # hidden layer through its random initial weights.
        return model(test.clamp_(features.amin(dim=0) - 1, features.amax(dim=0) + 1))

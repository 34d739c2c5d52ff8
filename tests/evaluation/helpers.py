"""Synthetic embeddings for the evaluation tests."""

import torch
from sklearn.datasets import load_digits

from cdssl_plugin.evaluation.features import LabeledEmbeddings


def create_embeddings(embeddings, labels):
    """Return `LabeledEmbeddings` in which every row is its own group."""
    group_ids = torch.randint(2**63 - 1, labels.shape, generator=torch.Generator().manual_seed(0))
    return LabeledEmbeddings(embeddings, labels, group_ids)


def load_digit_embeddings():
    """Return the pixels of scikit-learn's digits as training and test embeddings."""
    pixels, labels = load_digits(return_X_y=True)
    pixels = torch.tensor(pixels).float()
    labels = torch.tensor(labels)
    return create_embeddings(pixels[::2], labels[::2]), create_embeddings(
        pixels[1::2], labels[1::2]
    )


def create_correlated_embeddings(train_count, test_count):
    """Return training and test embeddings of 10 overlapping classes in 256 correlated features."""
    generator = torch.Generator().manual_seed(0)
    labels = torch.arange(train_count + test_count) % 10
    mixing = torch.randn(256, 256, generator=generator) * torch.arange(1, 257)[:, None] ** -0.5
    means = 0.5 * torch.randn(10, 256, generator=generator) * (torch.arange(256) < 30)
    latents = torch.randn(len(labels), 256, generator=generator) + means[labels]
    embeddings = (latents @ mixing).relu()
    train = create_embeddings(embeddings[:train_count], labels[:train_count])
    return train, create_embeddings(embeddings[train_count:], labels[train_count:])


def compute_probe_top1(predict, train, test, num_classes=10, epochs=20):
    predictions = predict(train, test.embeddings, num_classes, epochs).argmax(dim=1)
    return 100 * (predictions == test.labels).double().mean().item()

import numpy as np
import pytest
import torch
from sklearn.dummy import DummyClassifier
from sklearn.metrics import balanced_accuracy_score

import cdssl_plugin
from cdssl_plugin.errors import UserError
from cdssl_plugin.evaluation.class_balance import (
    compute_balanced_accuracy,
    compute_majority_accuracy,
    is_imbalanced,
)
from cdssl_plugin.evaluation.features import LabeledEmbeddings
from cdssl_plugin.evaluation.metrics import build_cross_validation_tasks, compute_correctness
from cdssl_plugin.report.tables import format_table
from tests.helpers import ROOT, load_config


def create_labels(*class_sizes):
    return torch.arange(len(class_sizes)).repeat_interleave(torch.tensor(class_sizes))


@pytest.mark.filterwarnings("ignore:y_pred contains classes not in y_true")
def test_majority_and_balanced_accuracy_match_scikit_learn():
    labels = create_labels(50, 0, 7, 20)
    predictions = torch.randint(4, labels.shape, generator=torch.Generator().manual_seed(0))
    expected = 100 * balanced_accuracy_score(labels, predictions)
    assert compute_balanced_accuracy(predictions == labels, labels) == pytest.approx(expected)
    expected = 100 * DummyClassifier().fit(labels, labels).score(labels, labels)
    assert compute_majority_accuracy(labels) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("all_sizes", "test_sizes", "expected"),
    [
        ((1000, 30), (100,), True),
        ((50, 50), (3, 7), False),
        ((6742, 5421), (1135, 892), False),
        ((5100, 5900), (100, 900), True),
    ],
    ids=["rare class", "split noise", "mnist", "uneven test split"],
)
def test_imbalance_is_detected(all_sizes, test_sizes, expected):
    assert is_imbalanced(create_labels(*all_sizes), create_labels(*test_sizes)) is expected


def test_uneven_classes_are_reported_with_the_majority_and_balanced_accuracy():
    images = np.random.default_rng(0).integers(0, 256, (1030, 16, 16, 3), dtype=np.uint8)
    labels = create_labels(1000, 30).tolist()
    checkpoint = ROOT / "tests/stored/v2/finished/last.ckpt"
    results = cdssl_plugin.evaluate(
        checkpoint, images, labels=labels, brief=True, **{"data.holdout": 0.3}
    )
    metrics = results["trained"]
    assert metrics["majority_top1"] > 94
    assert metrics["linear_top1"] == pytest.approx(metrics["majority_top1"], abs=1)
    assert metrics["balanced_accuracy"] == pytest.approx(50, abs=1)
    assert metrics["majority_balanced_accuracy"] == 50
    assert list(results["methods"].values()) == [[metrics]]
    lines = format_table(results["methods"]).splitlines()
    assert "linear balanced" in lines[0]
    assert lines[-1].startswith("| majority")


def create_grouped_embeddings(group_count, group_size):
    """Return groups of nearly equal embeddings, with one of 4 random labels for each group."""
    generator = torch.Generator().manual_seed(0)
    group_ids = torch.arange(group_count).repeat(group_size)
    labels = torch.randint(4, (group_count,), generator=generator)[group_ids]
    embeddings = torch.randn(group_count, 128, generator=generator)[group_ids]
    embeddings += 0.01 * torch.randn(embeddings.shape, generator=generator)
    return LabeledEmbeddings(embeddings, labels, 5 * group_ids)


@pytest.mark.parametrize("group_count", [2, 3, 60])
def test_cross_validation_scores_every_row_once_and_keeps_groups_whole(group_count):
    data = create_grouped_embeddings(group_count, 4)
    tasks = build_cross_validation_tasks(data)
    assert len(tasks) == min(5, group_count)
    scored_ids = torch.cat([test.group_ids for _, test in tasks])
    assert sorted(scored_ids.tolist()) == sorted(data.group_ids.tolist())
    for train, test in tasks:
        assert len(train.labels) + len(test.labels) == len(data.labels)
        assert not torch.isin(test.group_ids, train.group_ids).any()


def test_cross_validation_spreads_each_class_over_the_folds():
    labels = torch.arange(25) % 5
    data = LabeledEmbeddings(torch.zeros(25, 1), labels, torch.arange(25))
    for _, test in build_cross_validation_tasks(data):
        assert sorted(test.labels.tolist()) == [0, 1, 2, 3, 4]


def test_cross_validated_near_duplicates_with_random_labels_score_at_chance():
    tasks = build_cross_validation_tasks(create_grouped_embeddings(300, 3))
    correctness = compute_correctness(tasks, 4, load_config("cdssl"), torch.device("cpu"))
    assert set(correctness) == {"linear_top1", "knn_top1", "few_shot_top1"}
    assert all(correct.mean() < 0.35 for correct in correctness.values())


def test_cross_validation_refuses_a_single_group():
    with pytest.raises(UserError, match="at least 2 groups"):
        build_cross_validation_tasks(create_grouped_embeddings(1, 10))

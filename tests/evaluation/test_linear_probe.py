import numpy as np
import pytest
import torch
from sklearn import linear_model
from sklearn.preprocessing import StandardScaler
from torch.utils.flop_counter import FlopCounterMode

from cdssl_plugin.evaluation.linear_probe import predict_linear_probe
from cdssl_plugin.evaluation.logistic_regression import LogisticRegression
from tests.evaluation.helpers import (
    compute_probe_top1,
    create_correlated_embeddings,
    create_embeddings,
    load_digit_embeddings,
)


@pytest.mark.parametrize("row_count", [100, 600], ids=["dual", "primal"])
def test_solver_converges_to_scikit_learn_probabilities(row_count):
    train, test = create_correlated_embeddings(row_count, 200)
    scaler = StandardScaler().fit(train.embeddings)
    features = scaler.transform(train.embeddings)
    test_features = scaler.transform(test.embeddings)
    reference = linear_model.LogisticRegression(alpha=30, tol=1e-8, max_iter=1000)
    expected = reference.fit(features, train.labels).predict_proba(test_features)

    def append_constant(rows):
        return torch.nn.functional.pad(torch.as_tensor(rows).float(), (0, 1), value=10)

    solver = LogisticRegression(append_constant(features), train.labels, 10)
    for _ in range(3):
        solver.fit(30, 20)
    logits = solver.get_weight() @ append_constant(test_features).T
    np.testing.assert_allclose(logits.softmax(dim=0).T, expected, atol=0.01)


def test_linear_probe_matches_logistic_regression_at_any_scale():
    train, test = load_digit_embeddings()
    scaler = StandardScaler().fit(train.embeddings)
    reference = linear_model.LogisticRegression(max_iter=500)
    reference.fit(scaler.transform(train.embeddings), train.labels)
    expected = 100 * reference.score(scaler.transform(test.embeddings), test.labels)
    accuracy = compute_probe_top1(predict_linear_probe, train, test)
    assert accuracy == pytest.approx(expected, abs=1.5)

    scaled = [part._replace(embeddings=0.01 * part.embeddings) for part in (train, test)]
    assert compute_probe_top1(predict_linear_probe, *scaled) == pytest.approx(accuracy, abs=0.2)


@pytest.mark.parametrize("row_count", [500, 2000, 8000])
def test_linear_probe_is_within_a_point_of_the_best_weight_decay(row_count):
    train, test = create_correlated_embeddings(row_count, 4000)
    scaler = StandardScaler().fit(train.embeddings)
    accuracies = []
    for weight_decay in (1000, 100, 10):
        reference = linear_model.LogisticRegression(alpha=weight_decay, max_iter=300)
        reference.fit(scaler.transform(train.embeddings), train.labels)
        accuracies.append(100 * reference.score(scaler.transform(test.embeddings), test.labels))
    assert compute_probe_top1(predict_linear_probe, train, test) > max(accuracies) - 1


def test_linear_probe_is_deterministic_and_independent_of_other_test_rows():
    train, test = load_digit_embeddings()
    logits = predict_linear_probe(train, test.embeddings, 10, 20)
    assert torch.equal(logits, predict_linear_probe(train, test.embeddings, 10, 20))
    subset_logits = predict_linear_probe(train, test.embeddings[:5], 10, 20)
    torch.testing.assert_close(subset_logits, logits[:5], atol=1e-4, rtol=0)


def test_uninformative_features_score_as_the_majority_class():
    train, test = create_correlated_embeddings(150, 3000)
    train, test = (
        part._replace(labels=(torch.arange(len(part.labels)) % 29 == 0).long())
        for part in (train, test)
    )
    assert compute_probe_top1(predict_linear_probe, train, test, 2) > 96


def count_probe_flops(train, num_classes, epochs):
    with FlopCounterMode(display=False) as counter:
        predict_linear_probe(train, train.embeddings[:1], num_classes, epochs)
    return counter.get_total_flops()


def test_epochs_bound_the_cost():
    train, _ = load_digit_embeddings()
    assert count_probe_flops(train, 10, 1) < count_probe_flops(train, 10, 20) / 2


def test_many_classes_cost_a_few_dozen_passes_over_the_features():
    generator = torch.Generator().manual_seed(0)
    labels = torch.arange(3000) % 1000
    embeddings = torch.randn(1000, 64, generator=generator)[labels]
    embeddings += torch.randn(3000, 64, generator=generator)
    train = create_embeddings(embeddings[:2000], labels[:2000])
    test = create_embeddings(embeddings[2000:], labels[2000:])
    flops_per_pass = 4 * 2000 * 64 * 1000
    assert count_probe_flops(train, 1000, 20) < 50 * flops_per_pass
    assert compute_probe_top1(predict_linear_probe, train, test, 1000) > 80


@pytest.mark.parametrize("row_count", [1, 2, 3, 40])
@pytest.mark.parametrize("scale", [0, 1], ids=["constant", "separable"])
def test_degenerate_features_give_finite_logits(row_count, scale):
    labels = torch.arange(row_count) % 2
    train = create_embeddings(scale * labels[:, None].expand(-1, 8).float(), labels)
    logits = predict_linear_probe(train, train.embeddings, 3, 20)
    assert logits.isfinite().all()
    assert (logits.argmax(dim=1) < 2).all()  # class 2 has no training rows
    if scale:
        assert torch.equal(logits.argmax(dim=1), labels)


def test_weight_decay_selection_keeps_groups_together():
    """Copies of a validation row among the training rows would favor the weakest decay."""
    train, test = create_correlated_embeddings(300, 4000)
    copies = train.select(torch.arange(300).repeat_interleave(5))
    ungrouped = create_embeddings(copies.embeddings, copies.labels)
    accuracy = compute_probe_top1(predict_linear_probe, copies, test)
    assert accuracy > compute_probe_top1(predict_linear_probe, train, test) - 1
    assert accuracy > compute_probe_top1(predict_linear_probe, ungrouped, test) + 2

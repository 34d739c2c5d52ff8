import numpy as np
import pytest
import torch
from sklearn.neighbors import KNeighborsClassifier, NearestCentroid
from sklearn.preprocessing import normalize

from cdssl_plugin.evaluation import knn
from tests.evaluation.helpers import create_embeddings, load_digit_embeddings


@pytest.mark.parametrize("chunk_size", [None, 1, 77])
def test_knn_matches_scikit_learn_at_any_chunk_size(chunk_size):
    train, test = load_digit_embeddings()
    reference = KNeighborsClassifier(
        20, metric="cosine", weights=lambda distances: np.exp((1 - distances) / 0.1)
    )
    expected = reference.fit(train.embeddings, train.labels).score(test.embeddings, test.labels)
    assert knn.evaluate_knn(train, test, 10, 20, chunk_size).mean() == pytest.approx(expected)


def test_knn_caps_k_at_the_feature_bank_size():
    train = create_embeddings(torch.eye(2), torch.tensor([0, 1]))
    test = create_embeddings(torch.eye(2), torch.tensor([0, 0]))
    assert knn.evaluate_knn(train, test, 2, k=200).tolist() == [1, 0]


def test_knn_bounds_the_similarity_matrix_for_a_large_feature_bank(monkeypatch):
    chunk_sizes = []
    knn_predict = knn.knn_predict

    def record_chunk_size(queries, *arguments):
        chunk_sizes.append(len(queries))
        return knn_predict(queries, *arguments)

    monkeypatch.setattr(knn, "knn_predict", record_chunk_size)
    embeddings = torch.randn(100_000, 256, generator=torch.Generator().manual_seed(0))
    train = create_embeddings(embeddings, torch.arange(100_000) % 10)
    assert knn.evaluate_knn(train, train.select(torch.arange(300)), 10, 20).all()
    assert sum(chunk_sizes) == 300
    assert max(chunk_sizes) * 100_000 * 4 <= 2**25


@pytest.mark.filterwarnings("ignore:self.within_class_std_dev_")
def test_few_shot_with_all_labels_is_the_nearest_centroid():
    train, test = load_digit_embeddings()
    centroids = NearestCentroid().fit(normalize(train.embeddings), train.labels).centroids_
    predictions = (test.embeddings.numpy() @ normalize(centroids).T).argmax(axis=1)
    expected = (predictions == test.labels.numpy()).mean()
    accuracies = {
        shots: knn.evaluate_few_shot(train, test, shots).mean().item() for shots in (1, 10, 1000)
    }
    assert accuracies[1000] == pytest.approx(expected)
    assert accuracies[1] < accuracies[10] < expected

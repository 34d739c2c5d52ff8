import sys
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import cdssl_plugin
from cdssl_plugin.data.datamodule import DataModule
from cdssl_plugin.evaluation.visualization import compute_umap_points, find_nearest_neighbors
from tests.helpers import ROOT, load_config, write_image_folder

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def encoder():
    return cdssl_plugin.load(ROOT / "tests/stored/v2/finished/last.ckpt")


@pytest.fixture(scope="module")
def splits(encoder, tmp_path_factory):
    directory = write_image_folder(tmp_path_factory.mktemp("images"), "ab", 25)
    overrides = ["recipe=custom", f"data.train_path={directory}", "data.holdout=0.5"]
    config = load_config("cdssl", [*overrides, "data.num_workers=0"])
    return DataModule().get_splits(config, encoder.preprocessing)


def test_neighbors_follow_the_query_in_order_of_cosine(encoder, splits):
    candidates = encoder.embed(np.stack(list(splits.train.iterate_eval_images())))
    candidates /= np.linalg.norm(candidates, axis=1, keepdims=True)
    rows = find_nearest_neighbors(encoder, splits.train, CPU)
    assert len(rows) == 6
    for row in rows:
        embeddings = encoder.embed(np.stack(row))
        embeddings /= np.linalg.norm(embeddings, axis=1, keepdims=True)
        expected = np.sort(candidates @ embeddings[0])[::-1][:9]
        np.testing.assert_allclose(embeddings @ embeddings[0], expected, atol=1e-6)


def test_umap_points_are_labeled_and_the_thread_count_is_restored(encoder, splits, monkeypatch):
    thread_count = torch.get_num_threads()

    def fit_transform(embeddings):
        torch.set_num_threads(thread_count + 1)  # as numba's first parallel function does
        return embeddings[:, :2]

    umap = SimpleNamespace(
        __spec__=ModuleSpec("umap", None),
        UMAP=lambda **_: SimpleNamespace(fit_transform=fit_transform),
    )
    monkeypatch.setitem(sys.modules, "umap", umap)
    points = compute_umap_points(encoder, splits, CPU)
    assert [label for _, _, label in points] == splits.test.labels.tolist()
    assert torch.get_num_threads() == thread_count


def test_there_are_no_points_without_umap_learn(encoder, splits, monkeypatch):
    monkeypatch.setitem(sys.modules, "umap", None)
    assert compute_umap_points(encoder, splits, CPU) == []

"""The comparison of a teacher with a student without labels, and the selection that uses it."""

import pytest
import torch

import cdssl_plugin as cdssl
from cdssl_plugin.commands import distill
from cdssl_plugin.distillation.teacher_quality import compute_transitivity, is_teacher_better
from tests.distillation.test_distillation import TINY_KWARGS, create_teacher
from tests.helpers import write_image_folder


def create_embeddings(noise, seed, image_count=300):
    """Return noisy embeddings of 20 classes."""
    centers = torch.randn(20, 32, generator=torch.Generator().manual_seed(0))
    offsets = torch.randn(image_count, 32, generator=torch.Generator().manual_seed(seed))
    return centers[torch.arange(image_count) % 20] + noise * offsets


def test_transitivity_of_separate_cliques():
    # In a clique of 11, each of the 10 neighbors has 10 neighbors, one of which is the start.
    assert compute_transitivity(create_embeddings(0.01, 1, 220)) == pytest.approx(0.9)


def test_only_a_clearly_better_teacher_is_accepted():
    student = create_embeddings(1.2, seed=1)
    assert is_teacher_better(student, create_embeddings(0.4, seed=2))
    assert not is_teacher_better(student, create_embeddings(1.2, seed=2))
    assert not is_teacher_better(student, create_embeddings(2.0, seed=2))
    assert not is_teacher_better(student[:40], create_embeddings(0.4, seed=2)[:40])


def test_teacher_with_tight_but_unrelated_clusters_is_rejected():
    order = torch.randperm(300, generator=torch.Generator().manual_seed(0))
    assert not is_teacher_better(create_embeddings(1.2, 1), create_embeddings(0.1, 2)[order])


@pytest.mark.parametrize("is_better", [True, False])
def test_without_labels_only_a_better_teacher_changes_the_student(is_better, trained, monkeypatch):
    monkeypatch.setattr(distill, "is_teacher_better", lambda *_: is_better)
    directory = write_image_folder("images", [""], 200)
    kwargs = {**TINY_KWARGS, "max_epochs": 6, "probe": {"enabled": False}}
    run = cdssl.pretrain(directory, trained, teacher=create_teacher(), **kwargs)
    assert run.results["adaptation"]["blend"] == is_better
    assert (run.encoder.embed(directory) == cdssl.load(trained).embed(directory)).all() != is_better

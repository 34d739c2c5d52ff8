"""Distillation with local weights, through the public interfaces."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image
from sklearn.metrics.pairwise import paired_cosine_distances
from sklearn.neighbors import NearestNeighbors
from torch import nn

import cdssl_plugin as cdssl
from cdssl_plugin.commands.default_recipe import select_default_recipe
from cdssl_plugin.config.layers import ConfigLayers
from cdssl_plugin.data.datamodule import DataModule
from cdssl_plugin.distillation.targets import TeacherTargets
from cdssl_plugin.distillation.teacher import Teacher
from tests.commands.helpers import interrupt_at_step
from tests.helpers import (
    CPU_ARGS,
    assert_same_weights,
    load_checkpoint,
    read_results,
    run_cli,
    run_cli_expecting_error,
    write_image_folder,
)

TINY_KWARGS = {"batch_size": 16, "num_workers": 0, "accelerator": "cpu", "precision": 32}
TINY_KWARGS |= {"image_size": 16, "max_epochs": 2}


def create_teacher(seed=0):
    """Return a module whose embedding is a random projection of a 2 x 2 thumbnail."""
    torch.manual_seed(seed)
    return nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(12, 10))


def get_arguments(image_directory, teacher, *arguments):
    return (
        "pretrain",
        f"data.train_path={image_directory}",
        f"teacher={teacher}",
        "model=small_cnn",
        "data.image_size=16",
        "optimizer.batch_size=16",
        "data.num_workers=0",
        "max_epochs=3",
        *CPU_ARGS,
        *arguments,
    )


@pytest.fixture
def embedded_counts(monkeypatch):
    """Return a list that receives the number of images in each pass of a teacher."""
    counts = []
    compute = Teacher._compute
    monkeypatch.setattr(
        Teacher,
        "_compute",
        lambda self, images: counts.append(len(images)) or compute(self, images),
    )
    return counts


@pytest.fixture(scope="module")
def unlabeled_run(tmp_path_factory):
    root = tmp_path_factory.mktemp("distillation")
    write_image_folder(root / "images", ["<b>"], 200)
    kwargs = {**TINY_KWARGS, "max_epochs": 6, "checkpoint": {"dir": root}}
    distillation = {"keep_projection": True, "teacher_size": 16}
    return cdssl.pretrain(
        root / "images", "small_cnn", teacher=create_teacher(), distillation=distillation, **kwargs
    )


def test_student_learns_the_neighbors_of_the_teacher_on_held_out_images(unlabeled_run):
    results = unlabeled_run.results
    overlaps = [results[key]["teacher_neighbor_overlap"] for key in ("trained", "untrained")]
    assert overlaps[0] > overlaps[1] + 15

    distillation = unlabeled_run.spec.distillation
    search = distillation.neighbor_search
    assert not search.queries.match_hashes(unlabeled_run.spec.splits.train.image_hashes).any()
    bank, queries = (
        [images.loader.source.get_name(row) for row in images.rows.tolist()]
        for images in (search.bank, search.queries)
    )
    neighbors = [
        NearestNeighbors(n_neighbors=10, metric="cosine")
        .fit(encoder.embed(bank))
        .kneighbors(encoder.embed(queries))[1]
        for encoder in (unlabeled_run.encoder, distillation.teacher.encoder)
    ]
    expected = 10 * np.mean([len(set(a) & set(b)) for a, b in zip(*neighbors, strict=True)])
    assert overlaps[0] == pytest.approx(expected, abs=1)


def test_report_shows_three_rows_and_escaped_file_names(unlabeled_run):
    assert list(unlabeled_run.records) == ["distillation", "untrained", "teacher"]
    assert unlabeled_run.results["teacher"]["parameter_millions"] == 130 / 1e6
    assert all(record["images_per_second"] > 0 for (record,) in unlabeled_run.records.values())
    page = (unlabeled_run.folder / "report.html").read_text()
    assert page.count("<figcaption>&lt;b&gt;/") == 6 * (1 + 2 * 6)


def test_kept_projection_embeds_in_the_space_of_the_teacher_also_after_export(unlabeled_run):
    paths = sorted(write_image_folder("new", "ab", 4).glob("b/*"))
    embeddings = cdssl.load(unlabeled_run.checkpoint).embed(paths)
    np.testing.assert_array_equal(embeddings, unlabeled_run.encoder.embed(paths))
    cdssl.export(unlabeled_run.checkpoint, "export")
    np.testing.assert_allclose(cdssl.load("export").embed(paths), embeddings, atol=1e-5)
    script = runpy.run_path("export/load.py")
    inputs = torch.stack([script["transform"](Image.open(path)) for path in paths])
    np.testing.assert_allclose(script["model"](inputs).detach(), embeddings, atol=1e-4)

    images = unlabeled_run.spec.distillation.neighbor_search.queries
    paths = [images.loader.source.get_name(row) for row in images.rows.tolist()]
    teacher_embeddings = unlabeled_run.spec.distillation.teacher.encoder.embed(paths)
    distances = paired_cosine_distances(unlabeled_run.encoder.embed(paths), teacher_embeddings)
    mean_embeddings = np.tile(teacher_embeddings.mean(axis=0), (len(paths), 1))
    assert (
        distances.mean() < paired_cosine_distances(mean_embeddings, teacher_embeddings).mean() / 2
    )


def test_projection_is_appended_to_a_timm_student(image_directory):
    run = cdssl.pretrain(
        image_directory,
        "test_resnet",
        teacher=create_teacher(),
        distillation={"keep_projection": True},
        probe={"enabled": False},
        **TINY_KWARGS,
    )
    path = image_directory / "a/000.png"
    cdssl.export(run.encoder, "export")
    script = runpy.run_path("export/load.py")
    embedding = script["model"](script["transform"](Image.open(path))[None]).detach()
    assert embedding.shape == (1, 10)
    np.testing.assert_allclose(embedding, run.encoder.embed(path), atol=1e-4)


def test_teacher_runs_once_for_resumed_runs_and_other_students(
    image_directory, trained, embedded_counts
):
    arguments = get_arguments(image_directory, trained, "checkpoint.min_seconds=0")
    run_cli(*arguments, "output_dir=uninterrupted")
    assert sum(embedded_counts) == 48
    with interrupt_at_step(3):
        run_cli(*arguments, "output_dir=resumed")
    run_cli("pretrain", "output_dir=resumed")
    assert_same_weights("resumed", "uninterrupted")
    run_cli(*arguments, "backbone.kwargs.width=4", "output_dir=narrow")
    assert sum(embedded_counts) == 48

    teacher_results = read_results("narrow")["teacher"]
    for name in ("knn_top1", "linear_top1"):
        assert teacher_results[name] == read_results(trained)["trained"][name]
    prefixes = {key.partition(".")[0] for key in load_checkpoint("narrow")["state_dict"]}
    assert prefixes == {"backbone", "projector"}


def test_search_runs_the_teacher_once_and_scores_trained_weights(
    image_directory, trained, embedded_counts
):
    result = cdssl.tune(image_directory, trained, teacher=create_teacher(), trials=2, **TINY_KWARGS)
    assert len(embedded_counts) == 1
    assert len({trial["rankme"] for trial in result["trials"]}) == 2


def test_comparison_states_each_distillation_loss(image_directory):
    methods = ["distillation:label=default", "distillation:loss=cosine:label=cosine"]
    results = cdssl.compare(
        image_directory,
        "small_cnn",
        teacher=create_teacher(),
        methods=methods,
        seeds=[0],
        **TINY_KWARGS,
    )
    assert results["losses"] == {
        "default": "Distillation (cdssl loss) on the head, and with weight 1 on the backbone",
        "cosine": "Distillation (cosine loss) on the head",
    }


def test_other_teacher_weights_are_another_run(image_directory, embedded_counts):
    def distill(seed, **kwargs):
        teacher = create_teacher(seed)
        kwargs |= {**TINY_KWARGS, "probe": {"enabled": False}}
        return cdssl.pretrain(image_directory, "small_cnn", teacher=teacher, **kwargs).folder

    directories = [distill(seed) for seed in (0, 1, 0)]
    assert directories[0] == directories[2] != directories[1]
    assert len(embedded_counts) == 2
    with pytest.raises(cdssl.UserError, match="teacher_weights: stored"):
        distill(1, output_dir=directories[0])
    with pytest.raises(cdssl.UserError, match="pass it as teacher="):
        cdssl.pretrain(output_dir=directories[0])


def test_online_targets_of_whole_images_equal_the_cached_ones(image_directory, trained):
    teacher = cdssl.load(trained)
    paths = sorted(image_directory.glob("*/*"))
    embeddings = torch.from_numpy(teacher.embed(paths))
    inputs = teacher.normalize(255 * torch.stack([teacher.transform(path) for path in paths]))
    indices = torch.arange(len(paths))
    cached = TeacherTargets(embeddings, teacher.preprocessing)([inputs], indices)[0]
    online = TeacherTargets(embeddings, teacher.preprocessing, teacher)([inputs], indices * 0)[0]
    torch.testing.assert_close(online, cached, atol=1e-3, rtol=0)
    assert cached.std().item() == pytest.approx(1)
    assert cached.mean(dim=0).abs().max() < 1e-4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["method=simclr"], "expected a teacher together with method=distillation"),
        (["teacher=missing.ckpt"], "recipe=fast trains from scratch"),
        (["expander_dim=7"], "expected the teacher's 256 features, got 7"),
    ],
)
def test_invalid_settings_are_named(arguments, message, image_directory, trained):
    assert message in run_cli_expecting_error(*get_arguments(image_directory, trained, *arguments))
    assert not Path("outputs").exists()


@pytest.mark.parametrize(
    ("size", "overrides", "recipe", "reason"),
    [
        (80, {}, "distill", "8-bit and at least 64 px"),
        (80, {"distillation.keep_projection": True, "max_minutes": 1}, "distill", "8-bit"),
        (48, {}, "fast", "thumbnails of 48 px"),
        (80, {"data.image_size": 32}, "fast", "thumbnails of 32 px"),
        (80, {"data.train_path": "bands"}, "fast", "not 8-bit"),
        (80, {"recipe": "fast"}, "fast", None),
        (80, {"method": "simclr"}, "fast", None),
        (80, {"model": "resnet18"}, "custom", None),
    ],
)
def test_default_recipe_follows_the_images(size, overrides, recipe, reason, capsys):
    write_image_folder("photos", [""], 4, (size, 100))
    write_image_folder("bands", [""], 0)
    tifffile.imwrite("bands/a.tif", np.arange(size**2, dtype=np.uint16).reshape(size, size))
    request = ConfigLayers.from_overrides({"data.train_path": "photos", **overrides})
    config = select_default_recipe(request, DataModule()).to_config()
    assert config.recipe.name == recipe
    assert (config.teacher is not None) == (recipe == "distill")
    output = "".join(capsys.readouterr())
    assert (f"recipe={recipe}" in output and reason in output) if reason else not output

"""The selection of an adaptation's final weights."""

import re
import shlex

import pytest
import torch
from sklearn.neighbors import NearestNeighbors

import cdssl_plugin
from cdssl_plugin.adaptation import interpolation
from cdssl_plugin.adaptation.interpolation import WeightSelector, interpolate_weights
from cdssl_plugin.errors import UserError
from tests.adaptation.helpers import (
    RESNET_ARGS,
    compute_weight_changes,
    create_pretrained_model,
    run_adaptation,
)
from tests.commands.helpers import record_training_specs
from tests.helpers import (
    read_results,
    resolve_test_run,
    run_cli,
    run_cli_expecting_error,
    write_image_folder,
)

STEM_KEY = "conv1.0.weight"


def select_interpolation(spec, initial, trained):
    selector = WeightSelector(initial, spec.splits, spec.config, torch.device("cpu"), "32-true")
    return selector.select_interpolation(trained)


def test_initial_weights_are_kept_when_validation_accuracy_drops(capsys):
    model = create_pretrained_model()
    run = run_adaptation(write_image_folder("in", "abc", 40), "optimizer.lr=3")
    assert "no different" in capsys.readouterr().out
    assert not any(change.any() for change in compute_weight_changes(model, run).values())
    assert read_results(run)["trained"] == read_results(run)["untrained"]


def test_selection_accepts_a_gain_and_never_reads_the_test_split(monkeypatch):
    model = create_pretrained_model()
    spec = resolve_test_run(write_image_folder("in", "abc", 70), *RESNET_ARGS)
    splits = [spec.splits.train, spec.splits.validation, spec.splits.test]
    all_hashes = torch.cat([split.image_hashes for split in splits])
    assert len(all_hashes.unique()) == len(all_hashes) == 210
    read_hashes = []
    extract_features = interpolation.extract_features

    def record_images(encoder, images, device):
        read_hashes.append(images.image_hashes)
        return extract_features(encoder, images, device)

    monkeypatch.setattr(interpolation, "extract_features", record_images)
    encoder = spec.initial_encoder
    constant_encoder = encoder.with_weights({STEM_KEY: 0 * model.state_dict()[STEM_KEY]})
    result = select_interpolation(spec, constant_encoder, encoder)
    assert result.verdict == "better"
    assert result.alpha > 0
    assert not torch.isin(torch.cat(read_hashes), spec.splits.test.image_hashes).any()


def test_without_labels_alpha_is_the_largest_that_preserves_neighbors():
    stem = create_pretrained_model().state_dict()[STEM_KEY]
    images = write_image_folder("in", "abc", 40)
    spec = resolve_test_run(images, *RESNET_ARGS, "data.no_labels=true")
    initial = spec.initial_encoder
    noise = torch.randn_like(stem)

    def find_neighbors(encoder):
        embeddings = encoder.embed(images)
        search = NearestNeighbors(n_neighbors=5, metric="cosine")
        return search.fit(embeddings - embeddings.mean(axis=0)).kneighbors_graph().toarray()

    def compute_overlap(trained, alpha):
        neighbors = find_neighbors(interpolate_weights(initial, trained, alpha))
        return (find_neighbors(initial) * neighbors).sum() / (5 * 120)

    near, far, distant = (
        initial.with_weights({STEM_KEY: stem + scale * noise}) for scale in (1e-4, 1, 1e3)
    )
    assert select_interpolation(spec, initial, near).alpha == 1 / 8
    assert select_interpolation(spec, initial, distant).alpha == 0
    alpha = select_interpolation(spec, initial, far).alpha
    assert 0 < alpha < 1 / 8
    assert compute_overlap(far, alpha) >= 0.85 > compute_overlap(far, 2 * alpha)


def test_without_labels_alpha_is_smaller_on_large_images(image_directory):
    create_pretrained_model()
    overrides = ("data.no_labels=true", "data.image_size=128")
    spec = resolve_test_run(image_directory, *RESNET_ARGS, *overrides)
    assert select_interpolation(spec, spec.initial_encoder, spec.initial_encoder).alpha == 1 / 32


@pytest.mark.parametrize("output_dir", ["run", None])
def test_another_blend_repeats_no_training(output_dir, image_directory, monkeypatch):
    model = create_pretrained_model()
    specs = record_training_specs(monkeypatch)

    def run_with_blend(blend):
        arguments = ("data.no_labels=true", f"adapt.blend={blend}")
        run = run_adaptation(image_directory, *arguments, output_dir=output_dir)
        return compute_weight_changes(model, run), read_results(run)

    selected_changes, selected_results = run_with_blend("null")
    _, initial_results = run_with_blend(0)
    full_changes, full_results = run_with_blend(1)
    assert run_with_blend("null")[1] == selected_results
    assert len(specs) == 1
    alpha = selected_results["adaptation"]["blend"]
    assert 0 < alpha < full_results["adaptation"]["blend"] == 1
    assert full_changes["layer4.0.conv1.weight"].any()
    expected = {key: (alpha * change).to(change.dtype) for key, change in full_changes.items()}
    torch.testing.assert_close(selected_changes, expected)
    assert initial_results["trained"] == full_results["untrained"] != full_results["trained"]


def test_unvalidated_weights_are_refused_with_the_command_that_finishes_the_run(
    image_directory, monkeypatch
):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    create_pretrained_model()
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(WeightSelector, "select_interpolation", interrupt)
        run_adaptation(image_directory, "probe.enabled=false")
    with pytest.raises(UserError, match="have not been validated"):
        cdssl_plugin.load("run")
    continuation = ("pretrain", "continue_from=run/last.ckpt", "max_epochs=1")
    assert "have not been validated" in run_cli_expecting_error(*continuation)
    message = run_cli_expecting_error("export", "checkpoint=run/last.ckpt", "output=export")

    specs = record_training_specs(monkeypatch)
    run_cli(*shlex.split(re.search("cdssl (pretrain .*)", message)[1]))
    assert not specs
    assert (
        cdssl_plugin.load("run").checkpoint.metadata.adaptation == read_results("run")["adaptation"]
    )

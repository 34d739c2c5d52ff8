"""`cdssl compare` and its variants."""

import re
from pathlib import Path

import pytest

from cdssl_plugin.commands import compare, evaluate
from cdssl_plugin.commands.variants import describe_loss, parse_variant
from tests.commands.helpers import record_training_specs
from tests.helpers import (
    TINY_CLI_ARGS,
    load_config,
    read_results,
    run_cli,
    run_cli_expecting_error,
    write_image_folder,
)


@pytest.fixture
def command(image_directory):
    return ("compare", *TINY_CLI_ARGS, f"data.train_path={image_directory}", "output_dir=out")


def test_interrupted_comparison_resumes(command, trained, monkeypatch, capsys):
    Path("mine.yaml").write_text("defaults: [vicreg, _self_]\nname: <script>alert($1$)</script>\n")
    command += ("methods=[cdssl,mine.yaml,cdssl:convention=authors:lr=0.002]", "seeds=[0,1]")
    specs = record_training_specs(monkeypatch, interrupted_call=5)
    with pytest.raises(SystemExit):
        run_cli(*command)
    assert read_results("out")["seeds"] == [0]
    run_cli(*command)
    assert len(specs) == 7
    assert len({(spec.config.name, spec.config.seed) for spec in specs}) == 6

    results = read_results("out")
    assert [len(records) for records in results["methods"].values()] == [2, 2, 2, 2]
    for row, key in (("cdssl", "trained"), ("untrained", "untrained")):
        assert results["methods"][row][0].items() > read_results(trained)[key].items()
    assert results["configs"]["cdssl:convention=authors:lr=0.002"]["optimizer"]["lr"] == 0.002
    assert "±" in capsys.readouterr().out
    page = Path("out/report.html").read_text()
    assert "<script" not in page
    assert "&lt;script&gt;" in page
    assert not re.search(r"(src|href)=\"(?!data:)", page)
    assert "other settings" in run_cli_expecting_error(*command, "max_epochs=3")
    assert read_results("out") == results


def test_transfer_and_umap_are_computed_once(monkeypatch):
    monkeypatch.setenv("NUMBA_DISABLE_JIT", "1")  # Compiling UMAP takes a minute.
    images = write_image_folder("in", "ab", 20)
    command = ("compare", *TINY_CLI_ARGS, f"data.train_path={images}", "data.holdout=0.5")
    command += ("methods=[simclr]", "seeds=[3]", "transfer=digits", "output_dir=out")
    run_cli(*command)
    records = read_results("out")["methods"]
    assert records["simclr"][0]["transfer_top1"] > 70
    assert "UMAP of each" in Path("out/report.html").read_text()
    monkeypatch.setattr(evaluate, "compute_linear_top1", None)
    monkeypatch.setattr(compare, "compute_umap_points", lambda *_: pytest.fail("computed again"))
    run_cli(*command)
    assert read_results("out")["methods"] == records


def test_ablations_train_with_their_keys_and_are_recorded(command, monkeypatch):
    specs = record_training_specs(monkeypatch)
    entries = "cdssl:optimizer.batch_size=8:label=small batch,cdssl:head=false"
    run_cli(*command, f"methods=[{entries}]", "seeds=[0]")
    # These rows join later, and must take the shared settings and not those of the first row.
    entries += ",cdssl,simclr:max_steps=1:backbone.kwargs.width=2:label=narrow"
    run_cli(*command, f"methods=[{entries}]", "seeds=[0]")
    assert [spec.schedule.batch_size for spec in specs] == [8, 16, 16, 16]
    assert [spec.config.head for spec in specs] == [True, False, True, True]
    assert specs[-1].schedule.steps == 1

    results = read_results("out")
    rows = ["small batch", "cdssl:head=false", "cdssl", "narrow"]
    assert list(results["methods"]) == [*rows, "untrained", "untrained (narrow)"]
    assert results["methods"]["untrained"] != results["methods"]["untrained (narrow)"]
    assert results["differences"]["small batch"] == {
        "method": "cdssl",
        "optimizer.batch_size": 8,
        "head": True,
        "max_epochs": 2,
        "max_steps": None,
        "backbone.kwargs.width": None,
        "method_kwargs.proj_output_dim": 32,  # SimCLR's file sets another.
    }
    assert results["losses"]["narrow"] == "SimCLR on the head"
    assert "small batch" in Path("out/results.csv").read_text()


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ("cdssl:seed=1", "cannot be set for a single row"),
        ("cdssl:probe.epochs=1", "cannot be set for a single row"),
        ("cdssl:label=a,simclr:label=a", "used twice"),
        ("cdssl:label=majority", "reserved"),
        ("simclr:temprature=0.1", "did you mean 'method_kwargs.temperature'"),
        ("cdssl,cdssl:data.holdout=0.5", "would be scored on"),
    ],
)
def test_invalid_variant_is_refused_before_training(entries, message, command):
    assert message in run_cli_expecting_error(*command, f"methods=[{entries}]")
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ([], "CDSSL (our extension of the paper, preset auto) on the head, and with weight 1 on"),
        (["method_kwargs.preset=mnist"], "CDSSL (the paper's form, preset mnist) on the head"),
        (["head=false"], "on the backbone, without a head"),
    ],
)
def test_loss_description_names_the_form_and_the_outputs(arguments, expected):
    assert expected in describe_loss(load_config("cdssl", arguments))


def test_config_file_must_share_the_settings():
    Path("longer.yaml").write_text("defaults: [vicreg, _self_]\nmax_epochs: 7\n")
    message = run_cli_expecting_error("compare", "methods=[cdssl,longer.yaml]")
    assert f"max_epochs: cdssl has {load_config('cdssl').max_epochs}, vicreg has 7" in message


@pytest.mark.parametrize(("entry", "expected"), [("cdssl", 0.1), ("vicreg", None)])
def test_shared_option_applies_only_to_methods_that_have_it(entry, expected):
    config = parse_variant(entry, {"method_kwargs.eta": 0.1}).request.to_config()
    assert config.method_kwargs.get("eta") == expected


def test_invalid_seeds_are_refused():
    assert "repeats a seed" in run_cli_expecting_error("compare", "seeds=[1,1]")
    assert "did you mean 'seeds'" in run_cli_expecting_error("compare", "seeeds=[1]")


def test_other_variants_finish_when_one_diverges(command, capsys):
    run_cli(*command, "methods=[vicreg:lr=1e30,byol,lejepa:backbone_weight=1]", "seeds=[0]")
    assert "vicreg:lr=1e30 (diverged)" in capsys.readouterr().out
    assert "(diverged)" in Path("out/report.html").read_text()
    results = read_results("out")
    (initial_record,) = results["methods"]["untrained"]
    for name in ("byol", "lejepa:backbone_weight=1"):
        assert results["curves"][name][0][-1]["step"] == 4
        assert results["methods"][name][0]["rankme"] != initial_record["rankme"]

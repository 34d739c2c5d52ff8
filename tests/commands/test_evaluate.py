"""`cdssl eval`."""

from PIL import Image

from cdssl_plugin.report.page import render_report
from tests.helpers import read_results, run_cli, run_cli_expecting_error


def test_eval_reproduces_the_metrics_of_the_run(trained):
    run_cli("eval", f"checkpoint={trained / 'last.ckpt'}", "probe.epochs=5", "output_dir=out")
    results = read_results("out")
    for key in ("trained", "untrained"):
        assert results[key].items() > read_results(trained)[key].items()
    assert {"mlp_top1", "sample_correlation", "feature_correlation"} <= set(results["trained"])
    page = render_report({**results, "dataset": "mnist"}, {"cdssl": []})
    assert '<td class="paper">93.5</td>' in page


def test_eval_applies_image_size_and_refuses_keys_without_effect(trained):
    command = ("eval", f"checkpoint={trained / 'last.ckpt'}", "probe.epochs=1")
    run_cli(*command, "data.image_size=24", "output_dir=out")
    assert read_results("out")["image_size"] == 24
    assert read_results("out")["trained"]["rankme"] != read_results(trained)["trained"]["rankme"]
    assert "unknown key 'probe.enabled'" in run_cli_expecting_error(*command, "probe.enabled=false")


def test_eval_scores_no_resized_copy_of_a_training_image(trained, image_directory, tmp_path):
    for path in image_directory.glob("*/*.png"):
        copy_path = tmp_path / "copies" / path.relative_to(image_directory)
        copy_path.parent.mkdir(parents=True, exist_ok=True)
        Image.open(path).resize((24, 24)).save(copy_path)
    command = ("eval", f"checkpoint={trained}", "data.train_path=copies", "data.holdout=0.9")
    run_cli(*command, "probe.epochs=1", "output_dir=out")
    assert read_results("out")["test_images"] <= read_results(trained)["protocol"]["scored_images"]

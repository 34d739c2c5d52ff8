"""Runs the Python examples of the manual."""

import re
from pathlib import Path

import nbclient
import nbformat

import cdssl_plugin
from tests.helpers import (
    ROOT,
    TINY_API_KWARGS,
    TINY_CLI_ARGS,
    load_checkpoint,
    read_results,
    run_cli,
    run_cli_expecting_error,
    write_image_folder,
)

# UMAP compiles for a minute, and the report omits its figure if it cannot be imported.
NOTEBOOK_SETUP = "import sys; sys.modules['umap'] = None"
SHORT_RUN_KWARGS = "max_steps=2, batch_size=16, expander_dim=32, num_workers=0"


def read_python_blocks(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def shorten_runs(code):
    """Limit each run in `code` to two small steps, and Digits to 200 images."""
    code = re.sub(r"max_(minutes|epochs)=\d+", SHORT_RUN_KWARGS, code)
    return re.sub(r"digits\.(images|target)", r"\g<0>[:200]", code)


def test_custom_method_example_is_trained_tuned_and_compared(image_directory):
    (source,) = [block for block in read_python_blocks("methods.md") if "class Sigmoid" in block]
    Path("mine.py").write_text(source)
    arguments = (*TINY_CLI_ARGS, f"data.train_path={image_directory}")
    run_cli("pretrain", "method=mine.Sigmoid", *arguments, "output_dir=run")
    assert load_checkpoint("run")["state_dict"]["method.bias"] != -5
    assert "method=mine.Sigmoid" in run_cli_expecting_error("pretrain", "output_dir=run")

    run_cli("tune", "method=mine.Sigmoid", *arguments, "trials=2", "output_dir=study")
    assert "scale" in Path("study/tuned.yaml").read_text()

    from mine import Sigmoid

    methods = [Sigmoid, "mine.Sigmoid:scale=3", "simclr", "study/tuned.yaml"]
    cdssl_plugin.compare(
        image_directory,
        "small_cnn",
        methods=methods,
        seeds=[0],
        output_dir="comparison",
        **TINY_API_KWARGS,
    )
    results = read_results("comparison")
    expected_names = ["Sigmoid", "Sigmoid:scale=3", "simclr", "Sigmoid_tuned", "untrained"]
    assert list(results["methods"]) == expected_names
    assert results["configs"]["Sigmoid_tuned"]["method"] == "mine.Sigmoid"


def test_api_and_loss_examples_run_in_a_notebook():
    write_image_folder("photos", ["cats", "dogs"], 30)
    rows = [f"{path},{path.parent.name}" for path in Path("photos").glob("*/*")]
    Path("labels.csv").write_text("\n".join(["file,label", *rows]), encoding="utf-8-sig")
    sources = [NOTEBOOK_SETUP, *map(shorten_runs, read_python_blocks("python.md"))]
    sources += read_python_blocks("loss.md")
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))
    nbclient.execute(notebook, timeout=600)
    assert len(list(Path().rglob("last.ckpt"))) >= 4
    assert re.search(r"img/s|img \[|\?img", str(notebook)), "expected a progress bar"

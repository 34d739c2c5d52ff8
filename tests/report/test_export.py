import csv
import shutil
import subprocess
from pathlib import Path

import pytest

from cdssl_plugin.report.export import write_table_files
from tests.report.helpers import SPECIAL_NAME, create_results


def test_csv_has_means_standard_deviations_and_escaped_names(tmp_path):
    write_table_files(tmp_path, create_results())
    with (tmp_path / "results.csv").open(newline="") as file:
        rows = {row["method"]: row for row in csv.DictReader(file)}
    assert list(rows) == ["cdssl", f"'{SPECIAL_NAME}", "untrained", "majority"]
    assert float(rows["cdssl"]["linear_top1_mean"]) == 95.25
    assert float(rows["cdssl"]["linear_top1_std"]) == pytest.approx(0.125**0.5)
    assert rows["cdssl"]["loss"] == "CDSSL, Table 6"
    assert rows["cdssl"]["config.head"] == "True"
    assert rows[f"'{SPECIAL_NAME}"]["failure"] == "diverged"
    assert rows["majority"]["balanced_accuracy_mean"] == "50.0"


def test_latex_has_bold_leads_and_escaped_names(tmp_path):
    write_table_files(tmp_path, create_results())
    source = (tmp_path / "results.tex").read_text()
    assert r"cdssl & \textbf{95.25 $\pm$ 0.35} &" in source
    assert (
        r"a\_b \& 100\% \{x\}\textasciicircum{}\textasciitilde{}\#\$1\$\textbackslash{}" in source
    )
    assert r"majority & 80.00 & 50.00 & 80.00 & - \\" in source


@pytest.mark.skipif(shutil.which("pdflatex") is None, reason="pdflatex is not installed")
def test_latex_compiles():
    results = create_results()
    results["methods"]["[a]*"] = results["methods"]["untrained"]
    write_table_files(Path(), results)
    subprocess.run(["pdflatex", "-halt-on-error", "results.tex"], check=True, timeout=60)
    assert Path("results.pdf").stat().st_size > 0

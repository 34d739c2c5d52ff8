"""A comparison's table as results.csv and results.tex."""

import statistics
from pathlib import Path

from cdssl_plugin.report.tables import MAIN_METRICS, Results, build_table, describe_rows
from cdssl_plugin.utils.io import write_csv, write_text

_LATEX_ESCAPES = str.maketrans(
    {
        **{character: f"\\{character}" for character in "#$%&_{}"},
        "\\": r"\textbackslash{}",
        "^": r"\textasciicircum{}",
        "~": r"\textasciitilde{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "[": "{[}",  # after a line break, LaTeX would read [ and * as its arguments
        "]": "{]}",
        "*": "{*}",
        "±": r"$\pm$",
        "\n": " ",
    }
)


def escape_latex(text: str) -> str:
    """Return LaTeX source that typesets `text` literally."""
    return text.translate(_LATEX_ESCAPES)


def build_csv_rows(results: Results) -> list[dict[str, object]]:
    """Return one row for each method, with each metric's unrounded mean and standard deviation."""
    table = build_table(results["methods"])
    csv_rows = []
    for row in table.rows:
        csv_row: dict[str, object] = {
            "method": row,
            "seed_count": len(results["methods"].get(row, ())) or None,
            "failure": table.failures.get(row),
            "loss": results.get("losses", {}).get(row),
        }
        for column in table.columns:
            values = column.values.get(row, [])
            csv_row[f"{column.key}_mean"] = statistics.mean(values) if values else None
            csv_row[f"{column.key}_std"] = statistics.stdev(values) if len(values) > 1 else None
        differences = results.get("differences", {}).get(row, {})
        csv_row.update({f"config.{key}": value for key, value in differences.items()})
        csv_rows.append(csv_row)
    return csv_rows


def format_latex_document(results: Results) -> str:
    """Return a LaTeX document with the main table. Its `tabular` needs no package."""
    table = build_table(results["methods"], (*MAIN_METRICS, "transfer_top1"))
    titles = [escape_latex(column.title) for column in table.columns]
    lines = [
        r"\documentclass{article}",
        r"\usepackage[T1]{fontenc}",
        r"\usepackage[landscape,margin=1cm]{geometry}",
        r"\pagestyle{empty}",
        r"\begin{document}",
        rf"\begin{{tabular}}{{l{'r' * len(titles)}}}",
        r"\hline",
        " & ".join(["method", *titles]) + r" \\",
        r"\hline",
    ]
    for row in table.rows:
        cells = [escape_latex(table.format_row_label(row))]
        for column in table.columns:
            cell = escape_latex(column.format_cell(row))
            cells.append(rf"\textbf{{{cell}}}" if row == column.best_row else cell)
        lines.append(" & ".join(cells) + r" \\")
    lines += [r"\hline", r"\end{tabular}", r"\bigskip"]
    for row, description in describe_rows(results).items():
        lines += ["", escape_latex(f"{row}: {description}")]
    return "\n".join([*lines, r"\end{document}", ""])


def write_table_files(directory: Path, results: Results) -> None:
    """Write results.csv and results.tex to `directory`."""
    write_csv(directory / "results.csv", build_csv_rows(results))
    write_text(directory / "results.tex", format_latex_document(results))

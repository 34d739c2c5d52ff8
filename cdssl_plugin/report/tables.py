"""Metrics as text: means, standard deviations, confidence intervals and significant leads."""

import json
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

Results = Mapping[str, Any]
"""The content of a results.json."""
Records = Mapping[str, Sequence[Mapping[str, Any]]]
"""For each row of a table, one record of metrics for each seed."""

UNTRAINED_ROW = "untrained"
START_ROW = "start"
"""Replaces `UNTRAINED_ROW` for a run that starts from pretrained weights."""
TEACHER_ROW = "teacher"
MAJORITY_ROW = "majority"
"""Always predicts the most frequent class. It is derived from the records of the other rows."""
_SIGNIFICANCE_LEVEL = 0.05


class Column(NamedTuple):
    """How a metric is shown.

    Attributes:
        title: The column's header.
        digits: The number of decimal places.
        direction: 1 if higher is better, -1 if lower is better, and 0 if neither is.
        majority_key: The key of a record that holds the majority baseline of this metric.
    """

    title: str
    digits: int = 2
    direction: int = 1
    majority_key: str | None = None


COLUMNS = {
    "linear_top1": Column("linear top-1", majority_key="majority_top1"),
    "linear_top5": Column("linear top-5"),
    "balanced_accuracy": Column("linear balanced", majority_key="majority_balanced_accuracy"),
    "knn_top1": Column("kNN", majority_key="majority_top1"),
    "few_shot_top1": Column("few-shot", majority_key="majority_top1"),
    "rankme": Column("RankMe", digits=0, direction=0),
    "teacher_neighbor_overlap": Column("teacher's neighbors", digits=1),
    "parameter_millions": Column("parameters (M)", digits=1, direction=0),
    "images_per_second": Column("images/s", digits=0, direction=0),
    "mlp_top1": Column("MLP probe", majority_key="majority_top1"),
    "transfer_top1": Column("transfer"),
    "sample_correlation": Column("among samples", digits=3, direction=-1),
    "feature_correlation": Column("among features", digits=3, direction=-1),
}
MAIN_METRICS = (
    "linear_top1",
    "linear_top5",
    "balanced_accuracy",
    "knn_top1",
    "few_shot_top1",
    "rankme",
    "teacher_neighbor_overlap",
    "parameter_millions",
    "images_per_second",
)


class TableColumn(NamedTuple):
    """The values of the metric `key`: by row, one for each seed. `best_row` has a clear lead."""

    key: str
    title: str
    values: dict[str, list[float]]
    best_row: str | None

    def format_cell(self, row: str) -> str:
        """Return the mean of `row`, with the standard deviation if it has several seeds."""
        values = self.values.get(row)
        if not values:
            return "-"
        digits = COLUMNS[self.key].digits
        mean = f"{statistics.mean(values):.{digits}f}"
        return f"{mean} ± {statistics.stdev(values):.{digits}f}" if len(values) > 1 else mean


class Table(NamedTuple):
    """What the console, HTML, CSV and LaTeX tables show. `failures` holds labels by row."""

    rows: list[str]
    columns: list[TableColumn]
    failures: dict[str, str]

    def format_row_label(self, row: str) -> str:
        """Return the name of `row`, followed by its failure if it has one."""
        return f"{row} ({self.failures[row]})" if row in self.failures else row


def collect_metric_values(records: Records, key: str) -> dict[str, list[float]]:
    """Return each row's values of the metric `key`, omitting the rows that have none."""
    values_by_row = {
        row: [record[key] for record in seeds if record.get(key) is not None]
        for row, seeds in records.items()
    }
    return {row: values for row, values in values_by_row.items() if values}


def _get_majority_baseline(records: Records, key: str) -> float | None:
    majority_key = COLUMNS[key].majority_key
    values_by_row = collect_metric_values(records, majority_key) if majority_key else {}
    return statistics.mean(next(iter(values_by_row.values()))) if values_by_row else None


def find_significant_best(records: Records, key: str) -> str | None:
    """Return the row that beats every other by Welch's one-sided t-test at 5%, if there is one.

    A row that does not exceed the majority baseline is never returned.
    """
    values_by_row = collect_metric_values(records, key)
    direction = COLUMNS[key].direction
    if not direction or len(values_by_row) < 2 or min(map(len, values_by_row.values())) < 2:
        return None
    from scipy.stats import ttest_ind_from_stats

    means = {row: direction * statistics.mean(values) for row, values in values_by_row.items()}
    best_row = max(means, key=means.__getitem__)
    majority = _get_majority_baseline(records, key)
    if majority is not None and means[best_row] <= majority:
        return None
    best_values = values_by_row.pop(best_row)
    for row, values in values_by_row.items():
        test = ttest_ind_from_stats(
            mean1=means[best_row],
            std1=statistics.stdev(best_values),
            nobs1=len(best_values),
            mean2=means[row],
            std2=statistics.stdev(values),
            nobs2=len(values),
            equal_var=False,
            alternative="greater",
        )
        if not test.pvalue < _SIGNIFICANCE_LEVEL:  # NaN if both rows are the same constant
            return None
    return best_row


def _get_failure_labels(records: Records) -> dict[str, str]:
    """Return a label such as "diverged in 1 of 3" for each row that failed with any seed."""
    labels = {}
    for row, seeds in records.items():
        for failure in ("collapsed", "diverged"):
            count = sum(bool(record.get(failure)) for record in seeds)
            if 0 < count < len(seeds):
                labels[row] = f"{failure} in {count} of {len(seeds)}"
            elif count:
                labels[row] = failure
    return labels


def build_table(records: Records, keys: Sequence[str] = tuple(COLUMNS)) -> Table:
    """Tabulate those of the metrics `keys` that have values, with the majority baseline last."""
    rows = list(records)
    columns = []
    for key in keys:
        values_by_row = collect_metric_values(records, key)
        if not values_by_row:
            continue
        majority = _get_majority_baseline(records, key)
        if majority is not None and MAJORITY_ROW not in records:
            values_by_row[MAJORITY_ROW] = [majority]
            rows = [*records, MAJORITY_ROW]
        best_row = find_significant_best(records, key)
        columns.append(TableColumn(key, COLUMNS[key].title, values_by_row, best_row))
    return Table(rows, columns, _get_failure_labels(records))


def format_table(records: Records, keys: Sequence[str] = tuple(COLUMNS)) -> str:
    """Return the metrics `keys` as a Markdown table, with each significant lead in bold."""
    from tabulate import tabulate

    table = build_table(records, keys)
    cells = {"": [table.format_row_label(row) for row in table.rows]}
    for column in table.columns:
        cells[column.title] = [
            f"**{column.format_cell(row)}**" if row == column.best_row else column.format_cell(row)
            for row in table.rows
        ]
    alignments = ["left"] + ["right"] * len(table.columns)
    return tabulate(cells, "keys", "pipe", disable_numparse=True, colalign=alignments)


def compute_wilson_interval(percent: float, image_count: int) -> tuple[float, float]:
    """Return Wilson's 95% interval, in percent, for an accuracy on `image_count` images."""
    from scipy.stats import binomtest

    correct_count = round(percent / 100 * image_count)
    interval = binomtest(correct_count, image_count).proportion_ci(method="wilson")
    return 100 * float(interval.low), 100 * float(interval.high)


def compute_confidence_intervals(
    metrics: Mapping[str, float | None], image_count: int
) -> dict[str, tuple[float, float]]:
    """Return Wilson's 95% interval for each top-k accuracy of a classifier in `metrics`."""
    return {
        key: compute_wilson_interval(value, image_count)
        for key, value in metrics.items()
        if key in COLUMNS and "_top" in key and value is not None
    }


def format_evaluation_summary(records: Records, protocol: Mapping[str, Any]) -> str:
    """State how many images were scored, and the confidence interval of the first row."""
    accuracies = next(iter(collect_metric_values(records, "linear_top1").values()), None)
    if not accuracies:
        return "There are no labeled images to score on."
    image_count = protocol["scored_images"]
    mean = statistics.mean(accuracies)
    low, high = compute_wilson_interval(mean, image_count)
    qualifier = "cross-validated " if protocol["cross_validated"] else ""
    return (
        f"Scored on {image_count:,} {qualifier}{protocol['side']} images: "
        f"{mean:.2f} has a 95% interval of {low:.1f} to {high:.1f}."
    )


def describe_rows(results: Results) -> dict[str, str]:
    """Return each row's loss, and its values of the config keys in which the rows differ."""
    descriptions = {}
    for row in results["methods"]:
        loss = results.get("losses", {}).get(row)
        differences = results.get("differences", {}).get(row, {})
        settings = ", ".join(f"{key}={_format_value(value)}" for key, value in differences.items())
        if loss or settings:
            descriptions[row] = "; ".join(filter(None, [loss, settings]))
    return descriptions


def format_row_descriptions(results: Results) -> str:
    """Return `describe_rows` as one line for each row, or an empty string."""
    return "\n".join(f"{row}: {text}" for row, text in describe_rows(results).items())


def _format_value(value: object) -> str:
    """Format a config value as it is typed on the command line."""
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))

import pytest

from cdssl_plugin.report.tables import (
    compute_confidence_intervals,
    compute_wilson_interval,
    find_significant_best,
    format_row_descriptions,
    format_table,
)
from tests.report.helpers import SPECIAL_NAME, create_record, create_records, create_results


def parse_markdown_table(text):
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines()]
    return {row[0]: dict(zip(rows[0][1:], row[1:], strict=True)) for row in rows[2:]}


def test_significant_lead_is_bold():
    records = create_records(a=[95, 95.2, 95.1], b=[94, 94.1, 94.2])
    assert "**95.10 ± 0.10**" in format_table(records)


@pytest.mark.parametrize(
    ("first", "second"),
    [([95, 97, 93], [94, 94.1, 94.2]), ([99], [50]), ([99, 99], [99, 99])],
    ids=["noisy", "one seed", "equal"],
)
def test_lead_within_the_noise_is_not_marked(first, second):
    assert find_significant_best(create_records(a=first, b=second), "knn_top1") is None


def test_lower_correlation_leads():
    records = create_records("sample_correlation", a=[0.9, 0.91], b=[0.1, 0.11])
    assert find_significant_best(records, "sample_correlation") == "b"


def test_row_below_the_majority_baseline_does_not_lead():
    records = {
        "a": [create_record(70, 60), create_record(70.1, 60.1)],
        "b": [create_record(50, 50), create_record(50.1, 50.1)],
    }
    assert find_significant_best(records, "linear_top1") is None
    assert find_significant_best(records, "balanced_accuracy") == "a"


def test_table_has_a_majority_row_and_a_balanced_column():
    records = create_results()["methods"]
    table = parse_markdown_table(format_table(records))
    assert list(table) == ["cdssl", f"{SPECIAL_NAME} (diverged)", "untrained", "majority"]
    assert table["majority"] == {
        "linear top-1": "80.00",
        "linear balanced": "50.00",
        "kNN": "80.00",
        "RankMe": "-",
    }
    assert table["untrained"]["linear balanced"] == "55.50 ± 0.71"
    assert "majority" not in records


@pytest.mark.parametrize(("percent", "count"), [(20, 10), (0, 7), (100, 6), (93.5, 10_000)])
def test_interval_matches_wilsons_formula(percent, count):
    z = 1.959964
    p = percent / 100
    center = (p + z**2 / (2 * count)) / (1 + z**2 / count)
    half_width = z * (p * (1 - p) / count + z**2 / (4 * count**2)) ** 0.5 / (1 + z**2 / count)
    expected = [100 * (center - half_width), 100 * (center + half_width)]
    assert compute_wilson_interval(percent, count) == pytest.approx(expected, abs=1e-3)


def test_only_top_k_accuracies_get_intervals():
    assert set(compute_confidence_intervals(create_record(90, 70), 50)) == {
        "linear_top1",
        "knn_top1",
    }


def test_row_descriptions_state_the_loss_and_the_differing_keys():
    results = create_results()
    expected = f"cdssl: CDSSL, Table 6; head=true\n{SPECIAL_NAME}: head=false"
    assert format_row_descriptions(results) == expected
    assert format_row_descriptions({"methods": results["methods"]}) == ""

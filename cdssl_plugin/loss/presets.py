"""The weights of Eq. 25: the paper's Table 6, and our preset `auto`. Does not import torch."""

import math
from collections.abc import Collection, Mapping

from cdssl_plugin.errors import UserError, format_unknown_name

TERMS = ("acs", "ccs", "acf", "ccf", "ads", "cds", "adf", "cdf")
SIGNED_TERMS = ("ads", "adf")
"""The terms whose weight may be negative."""
WEIGHTED_TERM_COLUMNS = {term: f"{term}_share" for term in (*TERMS, "backbone")}
"""The name under which each weighted term is logged."""

TABLE_6 = {
    "mnist": (0.00001, 0.01, 0.0001, 0.001, 1.0, 110.0, 0.1, 1.0),
    "cifar10": (0.0001, 0.1, 0.001, 0.1, 0.1, 150.0, 0.1, 5.0),
    "stl10": (0.0001, 0.1, 0.001, 0.1, 1.0, 200.0, 0.1, 6.0),
    "cifar100": (0.0002, 0.01, 0.01, 0.2, 1.2, 160.0, 0.2, 6.0),
}
"""The paper's weights for each dataset, in the order of `TERMS`."""
AUTO_MEAN_WEIGHTS = {"acs": 8.0, "ccs": 2.0, "acf": 16.0, "ccf": 5.0, "ads": -175.0, "cds": 700.0}
"""The weights of `auto`, which apply to means. See `convert_mean_to_sum_weights`."""
PRESETS = (*TABLE_6, "auto")
FORMS = ("auto", "paper")
CONVENTIONS = ("paper", "authors")

# The authors' code swaps samples and features in the four correlation terms.
_SWAPPED_TERMS = {"acs": "acf", "ccs": "ccf", "acf": "acs", "ccf": "ccs"}


def convert_mean_to_sum_weights(
    weights: Mapping[str, float], batch_size: int, width: int
) -> dict[str, float]:
    """Convert weights that apply to means into weights for the paper's sums.

    Auto-correlation sums over pairs of items, and cross-correlation sums over items. HSIC is
    already a mean. Terms that are missing from `weights` get weight 0.
    """
    summand_counts = {
        "acs": batch_size * (batch_size - 1),
        "ccs": batch_size,
        "acf": width * (width - 1),
        "ccf": width,
    }
    return {term: weights.get(term, 0.0) / summand_counts.get(term, 1) for term in TERMS}


def get_view_pairs(view_count: int) -> list[tuple[int, int]]:
    """Return the index pairs to compare: (0, 1), and each further view with view 0 or 1."""
    return [(0, 1), *((index % 2, index) for index in range(2, view_count))]


def resolve_form(preset: str | None, overridden_terms: Collection[str], form: str | None) -> str:
    """Return `form` if set, else the form of `preset`. Eight weights alone select "paper"."""
    missing_terms = [term for term in TERMS if term not in overridden_terms]
    if form is None:
        return "auto" if preset == "auto" or (preset is None and missing_terms) else "paper"
    if form not in FORMS:
        raise UserError(format_unknown_name("form", form, FORMS))
    if form == "paper" and preset not in TABLE_6 and missing_terms:
        raise UserError(
            "the preset 'auto' has no weights for form='paper'; name a preset of Table 6 "
            f"({', '.join(TABLE_6)}), or give all eight weights "
            f"(missing: {', '.join(missing_terms)})"
        )
    return form


def get_preset_weights(
    preset: str, convention: str, batch_size: int, width: int
) -> dict[str, float]:
    """Return the eight weights of `preset` for embeddings of shape (batch_size, width)."""
    if preset == "auto":
        return convert_mean_to_sum_weights(AUTO_MEAN_WEIGHTS, batch_size, width)
    weights = dict(zip(TERMS, TABLE_6[preset], strict=True))
    if convention == "authors":
        return {term: weights[_SWAPPED_TERMS.get(term, term)] for term in TERMS}
    return weights


def rescale_weights_to_width(
    weights: Mapping[str, float], batch_size: int, source_width: int, target_width: int
) -> dict[str, float]:
    """Convert sum weights for `source_width` to `target_width`, keeping the weights of means."""
    unit_weights = dict.fromkeys(TERMS, 1.0)
    source_scales = convert_mean_to_sum_weights(unit_weights, batch_size, source_width)
    target_scales = convert_mean_to_sum_weights(unit_weights, batch_size, target_width)
    return {term: weights[term] / source_scales[term] * target_scales[term] for term in TERMS}


def get_preset_gamma(preset: str) -> float:
    """Return the kernel's gamma for which the weights of `preset` were chosen."""
    return 1.0 if preset == "auto" else 0.5


def check_weights(preset: str | None, overrides: Mapping[str, float]) -> None:
    """Raise `UserError` for an unknown preset or term, an invalid weight, or all-zero weights."""
    if preset is not None and preset not in PRESETS:
        raise UserError(format_unknown_name("preset", preset, PRESETS))
    for term, weight in overrides.items():
        if term not in TERMS:
            raise UserError(format_unknown_name("term", term, TERMS))
        if not math.isfinite(weight):
            raise UserError(f"weights.{term} must be finite, got {weight}")
        if weight < 0 and term not in SIGNED_TERMS:
            raise UserError(f"weights.{term} is {weight}, but only ads and adf may be negative")
    weights = get_preset_weights(preset or "auto", "paper", batch_size=2, width=2)
    weights.update(overrides)
    if not any(weights.values()):
        raise UserError("all eight weights are 0; at least one must be nonzero")

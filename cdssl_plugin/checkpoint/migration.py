"""Migration of stored configs to the current format."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from omegaconf import OmegaConf

from cdssl_plugin.config.identity import ADDED_KEYS, flatten_config
from cdssl_plugin.config.layers import apply_overrides, merge_with_defaults
from cdssl_plugin.config.loading import to_container
from cdssl_plugin.config.resume import update_config
from cdssl_plugin.config.schema import Config
from cdssl_plugin.config.validation import validate_config
from cdssl_plugin.loss.presets import TERMS

PREVIOUS_DEFAULTS: dict[int, dict[str, Any]] = {
    2: {"data.holdout_by": "content", **ADDED_KEYS},
}
"""For each earlier format version, the defaults that have changed since.

With them, a command still finds the default directory that it created under that version.
"""

_REMOVED_KEYS = ("strategy",)

# In format 1, the preset "auto" had these mean weights for Eq. 25.
_FORMAT1_AUTO_WEIGHTS = dict(zip(TERMS, (6.5, 0.25, 0.65, 2.5, -100, 300, 0, 0), strict=True))


def _uses_paper_form(method_kwargs: Mapping[str, Any]) -> bool:
    # Release 0.1.0 had no key `form`, and implemented only the paper's form.
    if form := method_kwargs.get("form", "paper"):
        return form == "paper"
    weights = method_kwargs.get("weights", {}).values()
    return sum(weight is not None for weight in weights) == len(TERMS)


def _migrate_from_format1(values: Mapping[str, Any]) -> dict[str, Any]:
    overrides: dict[str, Any] = {
        "adapt.enabled": False,
        "data.holdout_by": "position",
        "data.image_size": values["augmentations"][0].get("crop_size"),
        "method_kwargs.backbone_weight": 0,
    }
    method_kwargs = values["method_kwargs"]
    has_auto_preset = values["method"] == "cdssl" and method_kwargs.get("preset") == "auto"
    if has_auto_preset and _uses_paper_form(method_kwargs):
        overrides["method_kwargs.form"] = "paper"
        overrides["method_kwargs.mean_weights"] = _FORMAT1_AUTO_WEIGHTS
    return apply_overrides(values, overrides)


def migrate_config(values: Mapping[str, Any], version: int) -> Config:
    """Convert the nested `values` of format `version` to a config that describes the same run."""
    if version == 1:
        values = _migrate_from_format1(values)
    stored_keys = flatten_config(values, lists=False)
    missing = {key: value for key, value in ADDED_KEYS.items() if key not in stored_keys}
    retained = {key: value for key, value in values.items() if key not in _REMOVED_KEYS}
    merged = merge_with_defaults(apply_overrides(retained, missing))
    return validate_config(to_container(OmegaConf.create(merged)))


def iterate_previous_configs(config: Config, given_keys: Collection[str]) -> Iterator[Config]:
    """Yield `config` as each earlier format resolved it, newest first.

    Args:
        config: Resolved with the current defaults.
        given_keys: The dotted keys that the user set, which no default affects.
    """
    for version in sorted(PREVIOUS_DEFAULTS, reverse=True):
        defaults = PREVIOUS_DEFAULTS[version]
        config = update_config(
            config, {key: value for key, value in defaults.items() if key not in given_keys}
        )
        yield config

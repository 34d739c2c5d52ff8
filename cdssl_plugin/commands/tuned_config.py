"""The tuned.yaml of a search."""

from collections.abc import Collection, Mapping
from typing import Any

from omegaconf import OmegaConf

from cdssl_plugin.config.identity import flatten_config
from cdssl_plugin.config.layers import (
    LENGTH_KEYS,
    ConfigLayers,
    apply_overrides,
    find_method_config_file,
)
from cdssl_plugin.config.resume import config_to_overrides
from cdssl_plugin.config.schema import Config
from cdssl_plugin.models.pretrained import get_weights_source

# These concern only the search, or are stated by the file's defaults list.
_OMITTED_KEYS = ("data.evaluate_on", "data.holdout_by", "recipe.name", "method")


def format_tuned_config(
    config: Config, given_keys: Collection[str], best_overrides: Mapping[str, Any]
) -> str:
    """Return the YAML of a search's config, reduced to what differs from the defaults.

    Args:
        config: The config of the search.
        given_keys: The dotted keys that the user set. They are kept even at their default.
        best_overrides: The dotted keys and values of the best trial.
    """
    default_request = ConfigLayers.from_overrides(
        {"recipe": config.recipe.name, "method": config.method}
    )
    default_values = flatten_config(default_request.to_dict(), lists=False)
    overrides = {
        key: value
        for key, value in config_to_overrides(config).items()
        if default_values.get(key) != value or key in LENGTH_KEYS
    }
    if not (config.adapt.enabled or get_weights_source(config.backbone)):
        overrides.pop("adapt.enabled", None)  # Weights that are given later must still be adapted.
    values = flatten_config(config.model_dump(), lists=False)
    overrides.update({key: values[key] for key in given_keys if key in values})
    for key in _OMITTED_KEYS:
        overrides.pop(key, None)
    overrides.update(best_overrides, name=f"{config.name}_tuned")
    method_file = find_method_config_file(config.method)
    header = {
        "defaults": [method_file.stem, "_self_", {"override recipe": config.recipe.name}],
        "method": config.method,
    }
    return OmegaConf.to_yaml(apply_overrides(header, overrides))

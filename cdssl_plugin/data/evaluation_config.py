"""The config that selects the data on which a pretrained encoder is evaluated."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from cdssl_plugin.config.layers import ConfigLayers
from cdssl_plugin.config.schema import IMAGE_FOLDER_DATASETS, DataConfig
from cdssl_plugin.data.builtin import contains_builtin_dataset


def build_evaluation_config(
    pretraining_config: Mapping[str, Any], overrides: Mapping[str, Any]
) -> ConfigLayers:
    """Build a config for the data that `overrides` name, or else for the pretraining data.

    Args:
        pretraining_config: The nested config stored with the encoder, by us or by solo-learn.
        overrides: The user's values, by dotted key.
    """
    if "recipe" in overrides:
        return ConfigLayers.from_overrides(overrides)
    stored_data = pretraining_config.get("data", {})
    dataset = stored_data.get("dataset", "custom")
    if "data.train_path" in overrides:
        train_path = os.path.expanduser(overrides["data.train_path"] or "")
        recipe = dataset if contains_builtin_dataset(dataset, train_path) else "custom"
        return ConfigLayers.from_overrides({"recipe": recipe, **overrides})

    is_builtin = dataset not in IMAGE_FOLDER_DATASETS
    data = {key: stored_data[key] for key in DataConfig.model_fields if key in stored_data}
    data.update(format="image_folder", image_size=None, value_range=None)
    if is_builtin:
        data["val_path"] = None  # solo-learn's configs hold a placeholder path here.
    defaults = {
        "data": data,
        "seed": pretraining_config.get("seed", 0),
        "recipe": {"name": dataset if is_builtin else "custom"},
    }
    layers = ConfigLayers.from_overrides({"recipe": "custom", **overrides})
    user_overrides = {key: value for key, value in layers.overrides.items() if key != "recipe.name"}
    return replace(layers, overrides=user_overrides).with_defaults(defaults)

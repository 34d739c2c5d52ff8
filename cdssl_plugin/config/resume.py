"""Merging of a request with the config that an existing run stored."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from cdssl_plugin.config.identity import (
    DATA_PATH_KEYS,
    flatten_config,
    format_differences,
    is_runtime_key,
)
from cdssl_plugin.config.layers import LENGTH_KEYS, ConfigLayers, apply_overrides
from cdssl_plugin.config.schema import Config
from cdssl_plugin.config.validation import validate_config
from cdssl_plugin.errors import UserError, format_list

_MAX_LISTED_DIFFERENCES = 8


def update_config(config: Config, overrides: Mapping[str, Any]) -> Config:
    """Return a validated copy of `config` with the dotted `overrides` applied."""
    # Validating the schema's own defaults would convert 0 to 0.0, and so change the run's hash.
    return validate_config(apply_overrides(config.model_dump(exclude_unset=True), overrides))


def _get_fixed_values(config: Config, changeable_keys: Collection[str]) -> dict[str, Any]:
    return {
        key: value
        for key, value in flatten_config(config.model_dump()).items()
        if not is_runtime_key(key) and key not in changeable_keys
    }


def merge_resume_config(
    request: ConfigLayers, stored_config: Config, path: Path, changeable_keys: Collection[str] = ()
) -> Config:
    """Apply the overrides of `request` to `stored_config`.

    Args:
        request: Only its overrides are used. The stored values take precedence over its defaults.
        stored_config: The config of the existing run.
        path: The location of that run, for error messages.
        changeable_keys: Keys that may differ in addition to the runtime keys.

    Raises:
        UserError: If an override contradicts a stored training setting.
    """
    # A stored file must never decide which module is imported.
    if "." in stored_config.method and "method" not in request.overrides:
        raise UserError(
            f"{path} was trained with a custom method class: add method={stored_config.method}"
        )
    config = update_config(stored_config, request.resolve_overrides())
    differences = format_differences(
        _get_fixed_values(stored_config, changeable_keys),
        _get_fixed_values(config, changeable_keys),
    )
    if not differences:
        return config
    message = (
        f"{path} belongs to a run with other settings:"
        f"{format_list(differences, _MAX_LISTED_DIFFERENCES)}\n"
        "It was not modified. Choose another output_dir, or omit those arguments."
    )
    if any(line.startswith(LENGTH_KEYS) for line in differences):
        message += (
            f"\nTo train longer: cdssl pretrain continue_from={path} max_epochs=N output_dir=NEW"
        )
    raise UserError(message)


def config_to_overrides(config: Config) -> dict[str, Any]:
    """Return the overrides that reproduce the training settings and data paths of `config`."""
    return {
        key: value
        for key, value in flatten_config(config.model_dump(), lists=False).items()
        if (value is not None or key in LENGTH_KEYS)
        and (not is_runtime_key(key) or key in DATA_PATH_KEYS)
    }

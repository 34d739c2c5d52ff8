"""The settings that identify a run, and the hash that names its default directory.

The hash must not change between releases. It omits null values, `_RUNTIME_KEYS`, and each of
`ADDED_KEYS` while it has its neutral value. A changed default is recorded in
`checkpoint.migration.PREVIOUS_DEFAULTS`. tests/checkpoint/test_identity.py enforces both rules.
"""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from cdssl_plugin.config.schema import Config

# Keys and sections that do not affect the weights, so that a run can resume with other values.
_RUNTIME_KEYS = (
    "name",
    "output_dir",
    "probe",
    "knn_eval",
    "checkpoint",
    "auto_resume",
    "resume_from_checkpoint",
    "tensorboard",
    "wandb",
    "enable_progress_bar",
    "accelerator",
    "strategy",
    "devices",
    "num_nodes",
    "performance.cuda_graph",
    "distillation.cache_dir",
    "data.num_workers",
    "data.memory_gb",
    "data.skip_corrupt",
)

DATA_PATH_KEYS = ("data.train_path", "data.val_path", "data.labels_path")
"""Locations of the input. A run is identified by their content, so the files can move."""

ADDED_KEYS: dict[str, Any] = {}
"""Training keys added after format 2, each with the value that gives the behavior before it.

A key whose default is null, and for which null gives that behavior, needs no entry.
"""

_HASH_LENGTH = 10


def is_runtime_key(key: str) -> bool:
    """Return whether the dotted `key` is excluded from a run's identity."""
    return any(f"{key}.".startswith(f"{prefix}.") for prefix in (*_RUNTIME_KEYS, *DATA_PATH_KEYS))


def flatten_config(values: Any, prefix: str = "", *, lists: bool = True) -> dict[str, Any]:
    """Convert nested `values` to dotted keys. With `lists`, list indices become keys too."""
    if isinstance(values, Mapping):
        children = dict(values)
    elif lists and isinstance(values, list):
        children = dict(enumerate(values))
    else:
        return {prefix.rstrip("."): values}
    flattened: dict[str, Any] = {}
    for key, value in children.items():
        flattened.update(flatten_config(value, f"{prefix}{key}.", lists=lists))
    return flattened


def get_training_settings(config: Config) -> dict[str, Any]:
    """Return the dotted keys and values of `config` that determine the trained weights."""
    return {
        key: value
        for key, value in flatten_config(config.model_dump()).items()
        if value is not None and value != ADDED_KEYS.get(key) and not is_runtime_key(key)
    }


def get_solo_settings(config: Config) -> dict[str, Any]:
    """Return the settings that are hashed into the name of a solo-learn run.

    solo-learn holds no images out, so the split mode is fixed at its format-2 default.
    """
    return {**get_training_settings(config), "data.holdout_by": "content"}


def format_differences(
    stored: Mapping[str, Any],
    requested: Mapping[str, Any],
    labels: tuple[str, str] = ("stored", "requested"),
) -> list[str]:
    """Return one line for each key whose value differs between `stored` and `requested`."""
    keys = sorted(key for key in {*stored, *requested} if stored.get(key) != requested.get(key))
    return [
        f"{key}: {labels[0]} {stored.get(key)}, {labels[1]} {requested.get(key)}" for key in keys
    ]


def hash_settings(values: object) -> str:
    """Return a short hexadecimal hash of JSON-serializable `values`."""
    serialized = json.dumps(values, sort_keys=True)
    return hashlib.sha256(serialized.encode()).hexdigest()[:_HASH_LENGTH]

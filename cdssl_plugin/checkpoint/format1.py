"""Support for format 1, which identified images by file name and size and split them by index."""

import hashlib
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from cdssl_plugin.checkpoint.io import CHECKPOINT_FILENAME, Checkpoint
from cdssl_plugin.checkpoint.migration import migrate_config
from cdssl_plugin.config.identity import flatten_config, is_runtime_key
from cdssl_plugin.config.layers import ConfigLayers, apply_overrides
from cdssl_plugin.config.resume import merge_resume_config, update_config
from cdssl_plugin.config.schema import Config, DataConfig
from cdssl_plugin.data.datamodule import DataModule
from cdssl_plugin.data.sources import ImageSource
from cdssl_plugin.errors import UserError
from cdssl_plugin.utils.io import read_json, sanitize_name

_EXTENSIONS = (".jpg", ".jpeg", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".ppm", ".pgm")


def _compute_source_digest(source: ImageSource) -> str:
    assert source.image_folder is not None
    digest = hashlib.sha256()
    names = source.image_folder.get_relative_paths()
    for name, path in zip(names, source.image_folder.paths, strict=True):
        size = os.path.getsize(path) if os.path.exists(path) else 0
        digest.update(os.fsencode(f"{name}\0{size}\0"))
    return f"{len(source)} files ({digest.hexdigest()[:10]})"


def find_stored_source(
    stored_digest: str, data: DataConfig, data_module: DataModule, end_time: float | None = None
) -> ImageSource | None:
    """Return the part of the training source that a format-1 run read; None if it differs.

    Args:
        stored_digest: The value of "images" in the run's identity.
        data: Locates the images.
        data_module: Opens the images.
        end_time: When the run ended. If given, files that were added later are ignored.
    """
    source = data_module.get_source(data)
    if source.image_folder is None:
        return source if stored_digest == data.dataset else None
    candidates = [source.filter_paths(lambda path: path.lower().endswith(_EXTENSIONS))]
    if end_time is not None:
        candidates.append(
            candidates[0].filter_paths(lambda path: os.lstat(path).st_ctime <= end_time)
        )
    for candidate in candidates:
        if stored_digest.startswith(_compute_source_digest(candidate)):
            return candidate
    return None


def restore_holdout(
    checkpoint: Checkpoint, config: Config, data_module: DataModule
) -> Config | None:
    """Restore the split of a format-1 run, which trained on every image outside its holdout.

    Restricts the source of `data_module` to the files that the run read.

    Returns:
        `config` with the split settings of the run, or None if it names other images.
    """
    stored_digest = checkpoint.metadata.identity["images"]
    end_time = checkpoint.path.stat().st_mtime
    source = find_stored_source(stored_digest, config.data, data_module, end_time)
    if source is None:
        return None
    data_module.replace_source(config.data, source)
    stored_data = checkpoint.config.data
    if config.data.is_builtin and stored_data.evaluate_on != "holdout":
        return config
    overrides = {
        "data.holdout_by": "position",
        "data.holdout": stored_data.holdout,
        "data.fraction": stored_data.fraction,
        "seed": checkpoint.config.seed if stored_data.fraction else config.seed,
    }
    return update_config(config, overrides)


def find_unfinished_run(request: ConfigLayers, data_module: DataModule) -> Path | None:
    """Find the default directory of an unfinished format-1 run that matches `request`."""
    config = request.to_config()
    prefix = sanitize_name(f"{config.name}-{config.recipe.name}-")
    seeded_request = request.with_overrides({"seed": config.seed})
    for directory in sorted(Path(config.checkpoint.dir).glob(f"{prefix}*")):
        with suppress(UserError, OSError):
            if (directory / "results.json").exists():
                continue
            if read_json(directory / "args.json").get("format_version") != 1:
                continue
            checkpoint = Checkpoint.open(directory / CHECKPOINT_FILENAME)
            merge_resume_config(seeded_request, checkpoint.config, directory)
            stored_digest = checkpoint.metadata.identity["images"]
            if find_stored_source(stored_digest, config.data, data_module) is not None:
                return directory
    return None


def _restore_lists(values: Any) -> Any:
    """Convert each nested dict whose keys are indices to a list."""
    if not isinstance(values, dict):
        return values
    children = {key: _restore_lists(value) for key, value in values.items()}
    is_list = children and all(key.isdigit() for key in children)
    return list(children.values()) if is_list else children


def restore_search_config(identity: Mapping[str, Any], request: ConfigLayers) -> Config:
    """Rebuild the config of a format-1 search, which stored only its non-null training settings.

    The runtime keys are taken from `request`.
    """
    runtime_values = {
        key: value
        for key, value in flatten_config(request.to_dict()).items()
        if is_runtime_key(key) or key.startswith("recipe.")
    }
    settings = {key: value for key, value in identity.items() if key not in ("images", "num_nodes")}
    values = apply_overrides(
        {"expander_dim": identity["method_kwargs.proj_hidden_dim"]}, {**runtime_values, **settings}
    )
    return migrate_config(_restore_lists(values), 1)

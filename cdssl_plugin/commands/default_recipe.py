"""The choice of a recipe for images that come without one."""

import logging
import sys
from dataclasses import replace
from pathlib import Path

from cdssl_plugin.checkpoint.migration import iterate_previous_configs
from cdssl_plugin.commands.resolve import resolve_run
from cdssl_plugin.commands.run_directory import RunDirectory
from cdssl_plugin.config.layers import ConfigLayers
from cdssl_plugin.config.schema import Config
from cdssl_plugin.data.datamodule import DataModule
from cdssl_plugin.utils.logging import logger

_MIN_PHOTO_EDGE = 64
# A user who sets one of these has already chosen what is trained, and how.
_CHOICE_KEY_PREFIXES = (
    "recipe",
    "method",
    "teacher",
    "backbone",
    "adapt.enabled",
    "augmentations",
    "head",
    "expander_dim",
)


def _has_stored_run(request: ConfigLayers) -> bool:
    paths = request.get_run_paths()
    has_checkpoint = (
        paths.output_dir and RunDirectory(Path(paths.output_dir)).checkpoint_path.exists()
    )
    return bool(has_checkpoint or paths.resume_from_checkpoint or paths.continue_from)


def _resumes_earlier_release(
    request: ConfigLayers, config: Config, data_module: DataModule
) -> bool:
    """Return whether `request` began a run when `fast` was the default for all images."""
    previous_configs = iterate_previous_configs(config, request.overrides)
    if config.output_dir or not any(map(RunDirectory.find_candidates, previous_configs)):
        return False
    return resolve_run(request, data_module).resume_checkpoint is not None


def _find_reason_against_distillation(config: Config, data_module: DataModule) -> str | None:
    stats = data_module.get_statistics(config.data)
    if stats.is_high_bit_depth:
        return "the images are not 8-bit"
    if stats.channels not in (1, 3):
        return f"the images have {stats.channels} channels"
    size = min(stats.shorter_edge, config.data.image_size or stats.shorter_edge)
    return f"the images are thumbnails of {size} px" if size < _MIN_PHOTO_EDGE else None


def _report_choice(message: str) -> None:
    """Show `message` also to a Python caller who has not configured logging."""
    if logger.isEnabledFor(logging.INFO):
        logger.info(message)
    else:
        print(message, file=sys.stderr)


def select_default_recipe(request: ConfigLayers, data_module: DataModule) -> ConfigLayers:
    """Return `request` with the defaults of `recipe=distill` if its images are ordinary photos."""
    has_choice = any(key.startswith(_CHOICE_KEY_PREFIXES) for key in request.overrides)
    if has_choice or request.defaults["recipe"]["name"] != "fast" or _has_stored_run(request):
        return request
    # The user's keys of `distillation` are valid only once there is a teacher.
    overrides = {k: v for k, v in request.overrides.items() if not k.startswith("distillation.")}
    fast_request = replace(request, overrides=overrides)
    config = fast_request.to_config()
    if config.data.is_builtin:
        return request
    if reason := _find_reason_against_distillation(config, data_module):
        _report_choice(f"Using recipe=fast, which trains from scratch, because {reason}.")
        return request
    if _resumes_earlier_release(fast_request, config, data_module):
        return request
    request = replace(request, defaults=ConfigLayers.from_overrides({"recipe": "distill"}).defaults)
    _report_choice(
        f"Using recipe=distill, because the images are 8-bit and at least {_MIN_PHOTO_EDGE} px: "
        f"{request.defaults['backbone']['name']} learns from {request.defaults['teacher']}. "
        "recipe=fast trains from scratch instead."
    )
    return request

"""Runs a command as a Hydra app, so that --multirun, --cfg and launchers work."""

import argparse
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.types import RunMode
from omegaconf import DictConfig

from cdssl_plugin.config.composition import HYDRA_VERSION_BASE, PrimaryConfig
from cdssl_plugin.config.loading import (
    LINEAR_CONFIG_DIRECTORY,
    convert_config_errors,
    find_config_file,
    find_method_config_file,
    format_hydra_overrides,
)
from cdssl_plugin.errors import UserError
from cdssl_plugin.utils.process_state import replace_argv


class Job(NamedTuple):
    """One run of a Hydra app. A sweep has one job for each combination of values.

    Attributes:
        composed: The config that Hydra composed.
        cli_overrides: The dotted keys from the command line, with this job's values.
        file_values: The dotted keys from the user's config files.
        file_was_named: Whether the command line has --config-name.
    """

    composed: DictConfig
    cli_overrides: dict[str, Any]
    file_values: dict[str, Any]
    file_was_named: bool


@contextmanager
def disable_argparse_help_check() -> Iterator[None]:
    """Let `hydra.main` start on Python 3.14 and later, whose argparse rejects its lazy help."""
    parser_class: Any = argparse.ArgumentParser
    original_check = getattr(parser_class, "_check_help", None)
    parser_class._check_help = lambda self, action: None
    try:
        yield
    finally:
        if original_check is None:
            del parser_class._check_help
        else:
            parser_class._check_help = original_check


def is_multirun() -> bool:
    """Return whether the current job is part of a --multirun sweep."""
    return HydraConfig.initialized() and HydraConfig.get().mode == RunMode.MULTIRUN


def _parse_arguments(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("cdssl", add_help=False, allow_abbrev=False)
    parser.add_argument("--config-name", "-cn")
    parser.add_argument("--config-path", "-cp", "--config-dir", "-cd")
    parser.add_argument("--multirun", "-m", action="store_true")
    parser.add_argument("--cfg", "-c", choices=["job", "hydra", "all"])
    parser.add_argument("--resolve", action="store_true")
    parser.add_argument("overrides", nargs="*")
    return parser.parse_intermixed_args(arguments)


def _format_hydra_flags(parsed: argparse.Namespace, bundled_directory: Path) -> list[str]:
    flags = [f"--config-dir={bundled_directory}"]
    if parsed.multirun:
        flags.append("--multirun")
    if parsed.cfg:
        flags.append(f"--cfg={parsed.cfg}")
    if parsed.cfg and parsed.resolve:
        flags.append("--resolve")
    return flags


def _resolve_primary_config(
    parsed: argparse.Namespace, bundled_directory: Path, raw_values: Mapping[str, str]
) -> PrimaryConfig:
    is_linear_probe = bundled_directory == LINEAR_CONFIG_DIRECTORY
    if not is_linear_probe and parsed.config_name is None and "method" in raw_values:
        path = find_method_config_file(raw_values["method"])
    else:
        config_name = parsed.config_name or "cdssl.yaml"
        path = find_config_file(config_name, parsed.config_path, bundled_directory)
    if path.parent != bundled_directory:
        print(f"Using {path}", file=sys.stderr if parsed.cfg else sys.stdout)
    if is_linear_probe:
        return PrimaryConfig.for_linear_probe(path)
    return PrimaryConfig.for_pretraining(path, raw_values)


def launch_hydra_app(
    run_job: Callable[[Job], None], bundled_directory: Path, arguments: Sequence[str]
) -> None:
    """Compose the config that `arguments` describe, and call `run_job` once for each job.

    Args:
        run_job: The command's implementation.
        bundled_directory: The package's configs, searched after the directory of the user's file.
        arguments: The command line after the command's name.
    """
    parsed = _parse_arguments(arguments)
    overrides = [re.sub("^model=", "backbone.name=", override) for override in parsed.overrides]
    raw_values = {}
    for override in overrides:
        key, _, value = override.partition("=")
        raw_values[key.lstrip("+")] = value
    primary = _resolve_primary_config(parsed, bundled_directory, raw_values)
    if primary.recipe and "recipe" not in raw_values:
        overrides.append(f"recipe={primary.recipe}")
    hydra_arguments = [
        sys.argv[0],
        *_format_hydra_flags(parsed, bundled_directory),
        *format_hydra_overrides(overrides, sweep=parsed.multirun),
    ]

    def run_task(composed: DictConfig) -> None:
        task_overrides = list(HydraConfig.get().overrides.task)
        cli_overrides = {
            override.key_or_group: override.value()
            for override in OverridesParser.create().parse_overrides(task_overrides)
            if override.key_or_group in raw_values
        }
        try:
            run_job(Job(composed, cli_overrides, primary.user_values, bool(parsed.config_name)))
        except UserError as error:
            if is_multirun():  # Hydra records the failure and runs the remaining jobs.
                raise
            sys.exit(f"error: {error}")  # Bypass Hydra's handler, which would add its own lines.

    os.environ["HYDRA_FULL_ERROR"] = "1"  # Make Hydra re-raise errors, which `main` reports.
    GlobalHydra.instance().clear()
    with replace_argv(hydra_arguments), convert_config_errors(), disable_argparse_help_check():
        decorate = hydra.main(str(primary.directory), primary.name, HYDRA_VERSION_BASE)
        decorate(run_task)()

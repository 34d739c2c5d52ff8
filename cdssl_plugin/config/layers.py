"""A config in two layers: the user's overrides, and the defaults below them.

The layers stay separate because pretrained weights and stored runs replace the defaults after
composition, and the user's overrides take precedence over those too.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from cdssl_plugin.config.composition import PrimaryConfig, apply_overrides, rename_model_key
from cdssl_plugin.config.identity import flatten_config
from cdssl_plugin.config.loading import (
    PRETRAIN_CONFIG_DIRECTORY,
    find_method_config_file,
    read_yaml,
    to_container,
)
from cdssl_plugin.config.schema import Config
from cdssl_plugin.config.types import BaseConfig, PathString
from cdssl_plugin.config.validation import validate_config, validate_model

LENGTH_KEYS = ("max_epochs", "max_minutes", "max_steps")
"""The keys that end a run. Setting one of them clears the other two in all lower layers."""


def _sets_run_length(overrides: Mapping[str, Any]) -> bool:
    return any(overrides.get(key) for key in LENGTH_KEYS)


def merge_with_defaults(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the nested `values`, with missing keys taken from defaults.yaml."""
    defaults = read_yaml(PRETRAIN_CONFIG_DIRECTORY / "defaults.yaml")
    del defaults["defaults"]
    del defaults["hydra"]
    return apply_overrides(defaults, flatten_config(values, lists=False))


class RunPaths(BaseConfig):
    """The keys that locate a run's directory and checkpoints."""

    output_dir: PathString | None
    resume_from_checkpoint: PathString | None
    continue_from: PathString | None
    auto_resume: bool


@dataclass(frozen=True)
class ConfigLayers:
    """An unvalidated pretraining config.

    Attributes:
        defaults: Nested values, with unresolved interpolations.
        overrides: The dotted keys that the user set, in a call or in a file.
    """

    defaults: dict[str, Any]
    overrides: dict[str, Any]

    @classmethod
    def from_overrides(
        cls, overrides: Mapping[str, Any], file: Path | None = None
    ) -> "ConfigLayers":
        """Compose a config.

        Args:
            overrides: Nested or dotted keys, which may include `recipe`, `method` and `model`.
            file: The primary YAML file. By default, the bundled file of the method.
        """
        overrides = rename_model_key(flatten_config(overrides, lists=False))
        path = file or find_method_config_file(str(overrides.get("method", "cdssl")))
        primary = PrimaryConfig.for_pretraining(path, overrides)
        return cls.from_composed(
            primary.compose(), overrides, primary.user_values, file_was_named=file is not None
        )

    @classmethod
    def from_composed(
        cls,
        composed: DictConfig,
        call_overrides: Mapping[str, Any],
        file_values: Mapping[str, Any],
        *,
        file_was_named: bool,
    ) -> "ConfigLayers":
        """Split the result of Hydra's composition into layers.

        Args:
            composed: The composed config.
            call_overrides: The keys from the command line or the Python call.
            file_values: The dotted keys from the user's files.
            file_was_named: Whether the user chose the file, and therefore its method.
        """
        call_overrides = flatten_config(call_overrides, lists=False)
        overrides = {
            key: value
            for key, value in file_values.items()
            if value is not None or key in LENGTH_KEYS
        }
        if _sets_run_length(call_overrides):
            overrides = {key: value for key, value in overrides.items() if key not in LENGTH_KEYS}
        if "recipe" in overrides:
            overrides.setdefault("recipe.name", overrides.pop("recipe"))
        overrides.update(call_overrides)
        if "recipe" in overrides:
            overrides["recipe.name"] = overrides.pop("recipe")

        defaults = to_container(composed, resolve=False)
        if "method" in overrides:
            defaults.setdefault("name", str(overrides["method"]).rpartition(".")[2])
        elif file_was_named and "method" in defaults:
            overrides["method"] = defaults["method"]
        return cls(merge_with_defaults(defaults), overrides)

    def with_overrides(self, overrides: Mapping[str, Any]) -> "ConfigLayers":
        """Return a copy with additional dotted `overrides`."""
        return replace(self, overrides={**self.overrides, **overrides})

    def with_defaults(self, defaults: Mapping[str, Any]) -> "ConfigLayers":
        """Return a copy in which the nested or dotted `defaults` replace the current ones."""
        dotted_defaults = flatten_config(defaults, lists=False)
        return replace(self, defaults=apply_overrides(self.defaults, dotted_defaults))

    def to_dict(self) -> dict[str, Any]:
        """Merge the layers and resolve interpolations, without validation."""
        cleared = dict.fromkeys(LENGTH_KEYS) if _sets_run_length(self.overrides) else {}
        merged = apply_overrides(self.defaults, {**cleared, **self.overrides})
        return to_container(OmegaConf.create(merged))

    def resolve_overrides(self) -> dict[str, Any]:
        """Return the overrides with their interpolations resolved."""
        merged = OmegaConf.create(self.to_dict())
        resolved = {key: OmegaConf.select(merged, key) for key in self.overrides}
        return to_container(OmegaConf.create(resolved))

    def get_run_paths(self) -> RunPaths:
        """Validate and return the keys that are needed to decide which defaults apply."""
        values = self.to_dict()
        run_paths = {key: values[key] for key in RunPaths.model_fields}
        run_paths["auto_resume"] = values["auto_resume"]["enabled"]
        return validate_model(RunPaths, run_paths)

    def validate(self) -> None:
        """Raise for an invalid key, unless a stored run may still replace the defaults."""
        paths = self.get_run_paths()
        output_exists = paths.output_dir and Path(paths.output_dir).is_dir()
        if not (output_exists or paths.resume_from_checkpoint or paths.continue_from):
            self.to_config()

    def to_config(self) -> Config:
        """Merge the layers into a validated config."""
        return validate_config(self.to_dict())

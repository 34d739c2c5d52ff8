"""Composition of a config file with the bundled defaults and a recipe, through Hydra.

A user's file accepts the same keys as the command line: `recipe: fast`, `model: resnet18`, dotted
keys, and no `defaults` list. Hydra does not, so it receives a normalized copy of the file through
its `ConfigStore`.
"""

import copy
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from omegaconf import DictConfig, OmegaConf

from cdssl_plugin.config.identity import flatten_config, hash_settings
from cdssl_plugin.config.loading import (
    LINEAR_CONFIG_DIRECTORY,
    PRETRAIN_CONFIG_DIRECTORY,
    convert_config_errors,
    find_method_config_file,
    format_hydra_overrides,
    list_recipes,
    quote_string,
    read_yaml,
    to_container,
)
from cdssl_plugin.errors import UserError

HYDRA_VERSION_BASE = "1.2"
_SOLO_LEARN_WARMUP = {"scheduler.warmup_epochs": 10, "scheduler.warmup_start_lr": 3e-5}
"""The defaults in solo-learn's code, on which a file in its style relies."""


def apply_overrides(values: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of the nested `values` in which the dotted `overrides` are set."""
    # Building OmegaConf's nodes is slow, so only the sections that change pass through it.
    sections = {key.partition(".")[0].partition("[")[0] for key in overrides}
    with convert_config_errors():
        changed = OmegaConf.create({key: values[key] for key in values if key in sections})
        for key, value in overrides.items():
            OmegaConf.update(changed, key, value, merge=False, force_add=True)
    return {**copy.deepcopy(dict(values)), **to_container(changed, resolve=False)}


def rename_model_key(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Replace the shorthand `model` by `backbone.name`."""
    return {("backbone.name" if key == "model" else key): overrides[key] for key in overrides}


@dataclass(frozen=True)
class ConfigFile:
    """A YAML file, and the user's files that its `defaults` list includes.

    Attributes:
        path: The absolute path of the file.
        defaults: The entries of its `defaults` list, with each user's file as a `ConfigFile`.
        values: Its other keys, dotted.
    """

    path: Path
    defaults: "list[ConfigFile | str | dict[str, Any]]"
    values: dict[str, Any]

    @classmethod
    def read(cls, path: Path, including_paths: Collection[Path] = ()) -> "ConfigFile":
        """Read `path`. `including_paths` are the files whose `defaults` led to it."""
        if path in including_paths:
            raise UserError(f"{path} hides the file of the same name in `defaults`: rename it")
        values = read_yaml(path)
        if not values:
            raise UserError(f"expected config keys in {path}, got an empty file")
        defaults = values.pop("defaults", None) or []
        if not isinstance(defaults, list):
            raise UserError(f"{path}: expected a list for `defaults`, got {defaults!r}")
        for index, entry in enumerate(defaults):
            if isinstance(entry, str) and "/" not in entry:
                sibling = path.parent / f"{entry.removesuffix('.yaml')}.yaml"
                if sibling.is_file() and path.parent != PRETRAIN_CONFIG_DIRECTORY:
                    defaults[index] = cls.read(sibling, [*including_paths, path])
        return cls(path, defaults, rename_model_key(flatten_config(values, lists=False)))

    def collect_values(self) -> dict[str, Any]:
        """Return the dotted keys that this file and the user's files that it includes set."""
        values = {}
        for entry in self.defaults:
            if isinstance(entry, ConfigFile):
                values.update(entry.collect_values())
            elif isinstance(entry, dict) and "override recipe" in entry:
                values["recipe"] = entry["override recipe"]
        values.update(self.values)
        return {key: value for key, value in values.items() if not key.startswith("hydra.")}

    def includes_file_from(self, directory: Path) -> bool:
        """Return whether `defaults` names a file in `directory`, directly or indirectly."""
        for entry in self.defaults:
            if isinstance(entry, ConfigFile) and entry.includes_file_from(directory):
                return True
            if isinstance(entry, str) and (directory / entry).with_suffix(".yaml").is_file():
                return True
        return False

    def register(self, base: "ConfigFile | None" = None, *, keep_recipe: bool = False) -> str:
        """Store the file in Hydra's `ConfigStore`, and return its name there.

        Args:
            base: A file to include before all others.
            keep_recipe: Whether `recipe` is a plain key, as in scripts/linear. Otherwise it
                selects a config group, and the caller passes it as an override.
        """
        entries = self.defaults if base is None else [base, *self.defaults]
        defaults = [
            entry.register(keep_recipe=keep_recipe) if isinstance(entry, ConfigFile) else entry
            for entry in entries
        ]
        if "_self_" not in defaults:  # Hydra requires `override` entries to come last.
            defaults.insert(sum(not _is_override(entry) for entry in defaults), "_self_")
        values = {key: value for key, value in self.values.items() if not _indexes_list(key)}
        if not keep_recipe:
            values.pop("recipe", None)
        name = f"{self.path.stem.replace('.', '_')}-{hash_settings(str(self.path))}"
        with convert_config_errors():
            ConfigStore.instance().store(name, apply_overrides({"defaults": defaults}, values))
        return name


def _is_override(entry: object) -> bool:
    return isinstance(entry, dict) and any(str(key).startswith("override ") for key in entry)


def _indexes_list(key: str) -> bool:
    """Return whether `key` edits an entry of `augmentations`, which Hydra cannot merge."""
    return key.startswith("augmentations.")


def _infer_method_file(path: Path, values: Mapping[str, Any]) -> Path:
    """Return distillation's file in place of the default one if `values` ask for a teacher."""
    has_teacher = "teacher" in values or values.get("recipe") == "distill"
    is_default_file = path == PRETRAIN_CONFIG_DIRECTORY / "cdssl.yaml"
    return path.with_stem("distillation") if has_teacher and is_default_file else path


def _infer_recipe(keys: Collection[str]) -> str | None:
    """Return the default recipe for a user's own images, or None if `keys` name none."""
    if "data.train_path" not in keys:
        return None
    if "teacher" in keys:
        return "distill"
    return "custom" if "backbone.name" in keys or "backbone.weights" in keys else "fast"


@dataclass(frozen=True)
class PrimaryConfig:
    """What Hydra needs to compose a config.

    Attributes:
        directory: The first directory of the search path.
        name: The name of the primary config, in `directory` or in the `ConfigStore`.
        recipe: The recipe to select, or None to leave the choice to the `defaults` list.
        user_values: The dotted keys that the user's files set.
    """

    directory: Path
    name: str
    recipe: str | None
    user_values: dict[str, Any]

    @classmethod
    def for_pretraining(cls, path: Path, overrides: Mapping[str, Any]) -> "PrimaryConfig":
        """Prepare the pretraining config at `path`, given the dotted `overrides` of the call."""
        if path.parent == PRETRAIN_CONFIG_DIRECTORY:
            recipe = overrides.get("recipe") or _infer_recipe(overrides)
            return cls(path.parent, _infer_method_file(path, overrides).name, recipe, {})

        file = ConfigFile.read(path)
        user_values = file.collect_values()
        values = {key: value for key, value in user_values.items() if value is not None}
        values.update(overrides)
        recipe = values.get("recipe")
        has_bundled_defaults = file.includes_file_from(PRETRAIN_CONFIG_DIRECTORY)
        has_config_group = any(isinstance(entry, dict) for entry in file.defaults)
        # A file in solo-learn's style, or the output of `--cfg job`, is complete without a recipe.
        is_standalone = (
            not has_bundled_defaults
            and recipe is None
            and {"name", "method"} <= values.keys()
            and ("augmentations" in values or has_config_group)
        )
        if is_standalone:
            if "scheduler.warmup_share" not in values:
                for key in _SOLO_LEARN_WARMUP.keys() - user_values.keys():
                    file.values[key] = _SOLO_LEARN_WARMUP[key]
            return cls(path.parent, file.register(), None, user_values)

        if recipe is None and "recipe.name" not in values:
            recipe = _infer_recipe(values)
        if has_bundled_defaults:
            return cls(path.parent, file.register(), recipe, user_values)
        if recipe is None and values.get("recipe.name") in list_recipes():
            recipe = values["recipe.name"]
        method_path = find_method_config_file(str(values.get("method", "cdssl")))
        if method_path == path:
            method_path = PRETRAIN_CONFIG_DIRECTORY / path.name
        method_path = _infer_method_file(method_path, values)
        return cls(path.parent, file.register(ConfigFile.read(method_path)), recipe, user_values)

    @classmethod
    def for_linear_probe(cls, path: Path) -> "PrimaryConfig":
        """Prepare the linear probe's config at `path`."""
        if path.parent == LINEAR_CONFIG_DIRECTORY:
            return cls(path.parent, path.name, None, {})
        file = ConfigFile.read(path)
        if not file.includes_file_from(LINEAR_CONFIG_DIRECTORY):
            file.defaults.insert(0, "defaults")
        return cls(path.parent, file.register(keep_recipe=True), None, file.collect_values())

    def compose(self) -> DictConfig:
        """Compose the pretraining config, leaving the state of a calling Hydra app unchanged."""
        overrides = format_hydra_overrides([f"recipe={self.recipe}"] if self.recipe else [])
        bundled_url = quote_string(f"file://{PRETRAIN_CONFIG_DIRECTORY}")
        overrides.append(f"hydra.searchpath=[{bundled_url}]")
        caller_state = GlobalHydra.instance().hydra
        GlobalHydra.instance().hydra = None
        try:
            with (
                convert_config_errors(),
                hydra.initialize_config_dir(str(self.directory), version_base=HYDRA_VERSION_BASE),
            ):
                return hydra.compose(self.name, overrides)
        finally:
            GlobalHydra.instance().hydra = caller_state

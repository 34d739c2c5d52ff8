"""Locating and reading YAML files, and parsing `key=value` arguments with Hydra's grammar."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from cdssl_plugin.errors import UserError, format_unknown_name

_PACKAGE_DIRECTORY = Path(__file__).resolve().parents[1]
# A wheel has scripts/ inside the package, and a checkout has it beside the package.
_IS_WHEEL = (_PACKAGE_DIRECTORY / "scripts").is_dir()
SCRIPTS_DIRECTORY = (_PACKAGE_DIRECTORY if _IS_WHEEL else _PACKAGE_DIRECTORY.parent) / "scripts"
PRETRAIN_CONFIG_DIRECTORY = SCRIPTS_DIRECTORY / "pretrain"
LINEAR_CONFIG_DIRECTORY = SCRIPTS_DIRECTORY / "linear"

LINEAR_CONFIG_ALIASES = ("vicreg", "barlow", "barlow_twins", "simclr", "byol", "lejepa")
"""Other names for scripts/linear/cdssl.yaml, because the probe is the same for every method."""

# Paths and names may contain characters that Hydra's grammar rejects, so these keys are quoted.
_STRING_KEYS = frozenset(
    {
        "backbone.name",
        "backbone.weights",
        "checkpoint",
        "checkpoint.dir",
        "continue_from",
        "distillation.cache_dir",
        "teacher",
        "data.file_column",
        "data.group_column",
        "data.label_column",
        "data.labels_path",
        "data.train_path",
        "data.val_path",
        "images",
        "method",
        "model",
        "name",
        "output",
        "output_dir",
        "pretrained_feature_extractor",
        "resume_from_checkpoint",
    }
)


@contextmanager
def convert_config_errors() -> Iterator[None]:
    """Re-raise the exceptions of Hydra, OmegaConf and PyYAML as `UserError`."""
    try:
        yield
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, UnicodeError) as error:
        cause = f": {error.__cause__}" if error.__cause__ else ""
        raise UserError(f"cannot read the config: {error}{cause}") from None


def to_container(config: DictConfig, *, resolve: bool = True) -> dict[str, Any]:
    """Convert `config` to nested dicts and lists, resolving interpolations if `resolve` is set."""
    with convert_config_errors():
        return cast("dict[str, Any]", OmegaConf.to_container(config, resolve=resolve))


def read_yaml(file: Path) -> dict[str, Any]:
    """Read `file` without following its `defaults` or resolving its interpolations."""
    with convert_config_errors():
        config = OmegaConf.load(file)
    if not isinstance(config, DictConfig):
        raise UserError(f"expected a mapping of keys to values in {file}, got a list")
    return to_container(config, resolve=False)


def find_config_file(
    name: str,
    directory: str | None = None,
    bundled_directory: Path = PRETRAIN_CONFIG_DIRECTORY,
) -> Path:
    """Return the absolute path of the file that `--config-name` refers to.

    Args:
        name: A file name or path. The suffix .yaml is optional.
        directory: The only directory to search. By default, the working directory is searched
            first, and then `bundled_directory`.
        bundled_directory: The package's config directory for the current command.
    """
    if name.lower().endswith((".yml", ".yaml")) and not name.endswith(".yaml"):
        raise UserError(f"Hydra reads only files that end in .yaml; rename {name}")
    filename = name if name.endswith(".yaml") else f"{name}.yaml"
    user_file = Path(directory or ".").expanduser() / filename
    if user_file.is_file():
        return user_file.resolve()
    if directory:
        raise UserError(f"--config-name={filename} was not found in --config-path={directory}")
    if (bundled_directory / filename).is_file():
        return (bundled_directory / filename).resolve()
    is_linear_alias = Path(filename).stem in LINEAR_CONFIG_ALIASES
    if bundled_directory == LINEAR_CONFIG_DIRECTORY and is_linear_alias:
        return LINEAR_CONFIG_DIRECTORY / "cdssl.yaml"
    bundled_filenames = [path.name for path in bundled_directory.glob("*.yaml")]
    raise UserError(format_unknown_name("config", filename, bundled_filenames))


def find_method_config_file(method: str) -> Path:
    """Return the YAML file of a built-in method, or defaults.yaml for a user's `module.Class`."""
    return find_config_file("defaults" if "." in method else method)


def list_recipes() -> list[str]:
    """Return the names of the bundled recipes."""
    return sorted(path.stem for path in PRETRAIN_CONFIG_DIRECTORY.glob("recipe/*.yaml"))


def quote_string(text: str) -> str:
    """Quote `text` for Hydra's grammar, unless it is `null` or already quoted."""
    is_quoted = text[:1] in ("'", '"') and text[-1] == text[0]
    if text == "null" or is_quoted:
        return text
    return QuotedString(text, Quote.single).with_quotes()


def _check_recipe_name(recipe: str) -> None:
    recipes = list_recipes()
    if recipe not in recipes:
        raise UserError(f"{format_unknown_name('recipe', recipe, recipes)} ({', '.join(recipes)})")


def format_hydra_overrides(arguments: Sequence[str], *, sweep: bool = False) -> list[str]:
    """Convert `key=value` arguments to Hydra overrides that can set any key.

    Unknown keys are left to the schema, which suggests the closest valid one.

    Args:
        arguments: Command-line arguments.
        sweep: Whether commas separate the values of a `--multirun` sweep.
    """
    overrides = []
    for argument in arguments:
        key, separator, value = argument.partition("=")
        key = key.lstrip("+")
        if not separator and not key.startswith("~"):
            raise UserError(f"expected key=value, got '{argument}'")
        values = value.split(",") if sweep else [value]
        if key == "recipe":
            for recipe in values:
                _check_recipe_name(recipe)
            overrides.append(f"recipe={value}")
        elif key.startswith(("hydra.", "hydra/", "~")):
            overrides.append(argument)
        elif key in _STRING_KEYS:
            overrides.append(f"++{key}={','.join(map(quote_string, values))}")
        else:
            overrides.append(f"++{key}={value}")
    return overrides


def parse_overrides(arguments: Sequence[str]) -> dict[str, Any]:
    """Parse `key=value` arguments into a dict from dotted keys to typed values."""
    with convert_config_errors():
        overrides = OverridesParser.create().parse_overrides(format_hydra_overrides(arguments))
    return {override.key_or_group: override.value() for override in overrides}

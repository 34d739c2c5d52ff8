"""The variants of a comparison: methods and YAML files, each with optional overrides."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from cdssl_plugin.checkpoint.migration import migrate_config
from cdssl_plugin.config.identity import flatten_config, get_training_settings, is_runtime_key
from cdssl_plugin.config.layers import LENGTH_KEYS, ConfigLayers
from cdssl_plugin.config.loading import find_config_file, parse_overrides
from cdssl_plugin.config.resume import config_to_overrides, merge_resume_config
from cdssl_plugin.config.schema import Config
from cdssl_plugin.errors import UserError
from cdssl_plugin.methods import METHODS, build_method, get_method_class
from cdssl_plugin.methods.cdssl import CDSSL
from cdssl_plugin.methods.distillation import Distillation
from cdssl_plugin.report.tables import MAJORITY_ROW, START_ROW, UNTRAINED_ROW
from cdssl_plugin.utils.io import sanitize_name

# The keys in which variants may differ without naming them.
_METHOD_KEY_PREFIXES = ("method", "optimizer.lr")
_COMPARISON_DEFAULTS = {"probe.extended": True, "knn_eval.enabled": True}
_RESERVED_NAMES = (UNTRAINED_ROW, START_ROW, MAJORITY_ROW)


@dataclass(frozen=True)
class Variant:
    """One trained row of a comparison.

    Attributes:
        name: The row's label.
        request: The config of its runs, except for the seed and the directory.
        base_request: The same without `overrides`. Its shared settings are equal in all variants.
        overrides: The dotted keys that follow the method's name.
        is_labeled: Whether the user chose `name`.
    """

    name: str
    request: ConfigLayers
    base_request: ConfigLayers
    overrides: dict[str, Any]
    is_labeled: bool


def _is_option_applicable(key: str, method: str) -> bool:
    """Return False if `key` is an option of other methods, but not of `method`."""
    section, _, option = key.partition(".")
    option = option.partition(".")[0]
    if section != "method_kwargs" or option in get_method_class(method).Options.model_fields:
        return True
    return not any(option in other.Options.model_fields for other in METHODS.values())


def _expand_key(key: str, method: str, entry: str) -> str:
    """Expand `lr` and a method's bare options to dotted config keys."""
    if key == "lr":
        return "optimizer.lr"
    section = key.partition(".")[0]
    is_option = section in get_method_class(method).Options.model_fields
    if is_option or section not in Config.model_fields:
        return f"method_kwargs.{key}"
    if key in ("seed", "method") or is_runtime_key(key):
        raise UserError(
            f"methods: {entry} sets {key}, which cannot be set for a single row. Expected a key "
            "that affects training, such as optimizer.batch_size, or label=TEXT"
        )
    return key


def _omit_superseded(values: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Remove the length from `values` if `overrides` give another one."""
    has_length = any(map(overrides.get, LENGTH_KEYS))
    return {key: value for key, value in values.items() if not (has_length and key in LENGTH_KEYS)}


def parse_variant(entry: str, shared_overrides: Mapping[str, Any]) -> Variant:
    """Parse `SOURCE[:key=value]...`, where SOURCE is a method or a YAML file.

    A key is `label`, `lr`, an option of the method, or a dotted config key.
    """
    source, *arguments = entry.split(":")
    labels = [text.removeprefix("label=") for text in arguments if text.startswith("label=")]
    assignments = [text for text in arguments if text and not text.startswith("label=")]
    is_file = source not in METHODS and (source.endswith((".yaml", ".yml")) or "." not in source)
    file = find_config_file(source) if is_file else None
    method_override = {} if is_file else {"method": source}
    values = ConfigLayers.from_overrides(method_override, file).to_dict()
    default_name = ":".join([values["name"] if "." in source else source, *assignments])
    name = labels[-1] if labels else default_name

    base_overrides = {
        key: value
        for key, value in shared_overrides.items()
        if _is_option_applicable(key, values["method"])
    }
    base_overrides.update(method_override, name=name)
    overrides = {
        _expand_key(key, values["method"], entry): value
        for key, value in parse_overrides(assignments).items()
    }
    all_overrides = {**_omit_superseded(base_overrides, overrides), **overrides}
    request = ConfigLayers.from_overrides(all_overrides, file)
    base_request = ConfigLayers.from_overrides(base_overrides, file) if overrides else request
    return Variant(
        name,
        request.with_defaults(_COMPARISON_DEFAULTS),
        base_request.with_defaults(_COMPARISON_DEFAULTS),
        overrides,
        is_labeled=bool(labels),
    )


def parse_variants(entries: Sequence[str], shared_overrides: Mapping[str, Any]) -> list[Variant]:
    """Parse each of `entries`, and check that their directory names are distinct."""
    if not entries:
        raise UserError(
            "a comparison needs a method to train; `cdssl eval model=NAME` evaluates a model"
        )
    variants = [parse_variant(entry, shared_overrides) for entry in entries]
    used_names = {"", *_RESERVED_NAMES}
    for variant in variants:
        if sanitize_name(variant.name) in used_names:
            raise UserError(
                f"methods: the name '{variant.name}' is empty, reserved or used twice. Append "
                ":label=TEXT to that entry"
            )
        used_names.add(sanitize_name(variant.name))
    return variants


def get_shared_settings(config: Config) -> dict[str, Any]:
    """Return the training settings, except for the method, its options and the learning rate."""
    return {
        key: value
        for key, value in get_training_settings(config).items()
        if not key.startswith(_METHOD_KEY_PREFIXES)
    }


def _pin_stored_config(request: ConfigLayers, stored_config: Config, path: Path) -> ConfigLayers:
    """Fix the settings of an existing variant, so that further seeds repeat them."""
    merge_resume_config(request, stored_config, path)
    pinned = config_to_overrides(stored_config)
    del pinned["seed"]
    return replace(request, overrides={**pinned, **request.overrides})


def _pin_shared_config(
    request: ConfigLayers, shared_config: Config, path: Path, overrides: Mapping[str, Any]
) -> ConfigLayers:
    """Give a new variant the shared settings, except for its method and its `overrides`."""
    checked = {
        key: value
        for key, value in request.overrides.items()
        if not key.startswith(_METHOD_KEY_PREFIXES) and key not in overrides
    }
    if "recipe" not in overrides:  # Another recipe replaces all the shared settings.
        checked["method"] = shared_config.method
        merge_resume_config(replace(request, overrides=checked), shared_config, path)
    pinned = {
        key: value
        for key, value in _omit_superseded(config_to_overrides(shared_config), overrides).items()
        if key != "seed"
        and not key.startswith("method")
        and ("recipe" not in overrides or key.startswith("data."))
    }
    if "optimizer.name" in overrides:  # The default weight decay depends on the optimizer.
        pinned.pop("optimizer.weight_decay", None)
    return replace(request, overrides={**pinned, **request.overrides})


def inherit_comparison_config(
    variants: Sequence[Variant], results: Mapping[str, Any], path: Path
) -> list[Variant]:
    """Apply the settings of the existing comparison in `path`, also to new variants and seeds."""
    version = results["format_version"]
    configs = {name: migrate_config(values, version) for name, values in results["configs"].items()}
    if "shared_config" in results:
        shared_config = migrate_config(results["shared_config"], version)
    else:  # Before format 3, rows could differ only in the method and the learning rate.
        shared_config = configs[min(configs, key=lambda name: "lr=" in name)]
    inherited = []
    for variant in variants:
        if variant.name in configs:
            request = _pin_stored_config(variant.request, configs[variant.name], path)
        else:
            request = _pin_shared_config(variant.request, shared_config, path, variant.overrides)
        base_request = request
        if variant.overrides:
            base_request = _pin_shared_config(variant.base_request, shared_config, path, {})
        inherited.append(replace(variant, request=request, base_request=base_request))
    return inherited


def find_differences(configs: Mapping[str, Config]) -> dict[str, dict[str, Any]]:
    """Return each row's values of the training settings in which the rows differ.

    A method's option is compared only among the rows that have it.
    """
    values = {name: flatten_config(config.model_dump()) for name, config in configs.items()}
    keys = {key for row in values.values() for key in row if not is_runtime_key(key)}
    differences: dict[str, dict[str, Any]] = {name: {} for name in configs}
    for key in sorted(keys):
        column = {
            name: row.get(key)
            for name, row in values.items()
            if _is_option_applicable(key, configs[name].method)
        }
        first_value = next(iter(column.values()), None)
        if any(value != first_value for value in column.values()):
            for name, value in column.items():
                differences[name][key] = value
    return differences


def describe_loss(config: Config) -> str:
    """State which loss `config` trains with, and on which outputs."""
    method = build_method(config)
    name = type(method).__name__
    backbone_weight = method.options.backbone_weight
    if isinstance(method, CDSSL):
        criterion = method.options.build_criterion(batch_size=2, width=2)
        form = "the paper's form" if criterion.form == "paper" else "our extension of the paper"
        name = f"CDSSL ({form}, preset {method.options.preset})"
        backbone_weight = criterion.backbone_weight
    elif isinstance(method, Distillation):
        name = f"Distillation ({method.options.loss} loss)"
        backbone_weight = 0 if method.options.loss == "cosine" else backbone_weight
    if not config.head:
        return f"{name} on the backbone, without a head"
    if backbone_weight:
        return f"{name} on the head, and with weight {backbone_weight:g} on the backbone"
    return f"{name} on the head"

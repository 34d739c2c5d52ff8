"""The config and the encoder with which a new, continued or resumed run begins."""

import tempfile
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from torch import nn

from cdssl_plugin.adaptation.setup import apply_adaptation_defaults
from cdssl_plugin.checkpoint import format1, format2
from cdssl_plugin.checkpoint.io import (
    CHECKPOINT_FILENAME,
    METADATA_KEY,
    Checkpoint,
    write_checkpoint,
)
from cdssl_plugin.checkpoint.metadata import CheckpointMetadata
from cdssl_plugin.commands.distill import get_teacher_overrides, suggest_offline_recipe
from cdssl_plugin.config.layers import LENGTH_KEYS, ConfigLayers
from cdssl_plugin.config.resume import merge_resume_config, update_config
from cdssl_plugin.config.schema import Config
from cdssl_plugin.data.datamodule import DataModule
from cdssl_plugin.distillation.teacher import load_teacher_encoder
from cdssl_plugin.errors import UserError
from cdssl_plugin.methods import resolve_method_options
from cdssl_plugin.models.custom_module import has_trained_weights
from cdssl_plugin.models.encoder import Encoder
from cdssl_plugin.models.factory import build_augmentation, build_encoder
from cdssl_plugin.models.from_checkpoint import get_encoder_spec, load_checkpoint_encoder
from cdssl_plugin.models.pretrained import (
    adapt_weights,
    get_weights_source,
    load_encoder,
    wrap_custom_module,
)
from cdssl_plugin.training.sanity_check import run_sanity_check
from cdssl_plugin.utils.device import resolve_device
from cdssl_plugin.utils.seeding import fork_rng_with_seed

# The keys that determine the shapes of the weights, which a continued run must keep.
_ARCHITECTURE_KEY_PREFIXES = (
    "backbone.",
    "teacher",
    "head",
    "expander_dim",
    "method_kwargs.proj_",
    "data.image_size",
)


@dataclass(frozen=True)
class InitialState:
    """The part of a `RunSpec` that can be resolved without reading all images."""

    config: Config
    encoder: Encoder
    pretrained: bool
    parent_checkpoint: Checkpoint | None = None
    resume_checkpoint: Checkpoint | None = None
    teacher_encoder: Encoder | None = None


def _load_teacher(config: Config, data_module: DataModule) -> Encoder | None:
    if config.teacher is None:
        return None
    stats = data_module.get_statistics(config.data)
    with suggest_offline_recipe(config):
        return load_teacher_encoder(config, data_module.teacher, stats)


def _resolve_new_state(request: ConfigLayers, data_module: DataModule) -> InitialState:
    config = resolve_method_options(request.to_config())
    module = data_module.module
    given_encoder = None
    pretrained = False
    if weights_source := get_weights_source(config.backbone):
        with suggest_offline_recipe(config):
            given_encoder = load_encoder(weights_source, config.backbone, module)
        pretrained = True
    elif module is not None:
        given_encoder = wrap_custom_module(module)
        pretrained = has_trained_weights(module)
    parent_checkpoint = given_encoder.checkpoint if given_encoder else None

    adapt = pretrained if config.adapt.enabled is None else config.adapt.enabled
    if adapt:
        if given_encoder is None:
            raise UserError("adapt.enabled=true needs pretrained weights: set backbone.weights")
        request = apply_adaptation_defaults(
            request, given_encoder, has_teacher=bool(config.teacher)
        )
        pretrained = True
    request = format2.inherit_split_mode(request, parent_checkpoint)
    config = resolve_method_options(request.with_overrides({"adapt.enabled": adapt}).to_config())
    if parent_checkpoint and parent_checkpoint.version == 1:
        config = format1.restore_holdout(parent_checkpoint, config, data_module) or config

    encoder = build_encoder(
        config,
        data_module.get_statistics(config.data),
        given_encoder,
        pretrained=pretrained,
        is_size_configured=bool(request.overrides.get("data.image_size")),
    )
    config = update_config(config, {"data.image_size": encoder.preprocessing.size})
    teacher_encoder = _load_teacher(config, data_module)
    if teacher_encoder is not None:
        device = resolve_device(config.accelerator, config.devices)
        config = update_config(
            config, get_teacher_overrides(request, config, teacher_encoder, device)
        )
    return InitialState(
        config, encoder, pretrained, parent_checkpoint, teacher_encoder=teacher_encoder
    )


def _resolve_continued_state(
    request: ConfigLayers, data_module: DataModule, parent_checkpoint: Checkpoint
) -> InitialState:
    if not parent_checkpoint.metadata.finished:
        raise UserError(
            f"continue_from={parent_checkpoint.path} has not finished: repeat its original "
            "command to resume it"
        )
    parent_checkpoint.check_complete()
    if not any(map(request.overrides.get, LENGTH_KEYS)):
        raise UserError("continue_from needs the additional length: max_epochs=N or max_minutes=N")
    overrides = request.resolve_overrides()
    architecture_overrides = {
        key: value
        for key, value in overrides.items()
        if key == "method" or key.startswith(_ARCHITECTURE_KEY_PREFIXES)
    }
    parent_config = merge_resume_config(
        replace(request, overrides=architecture_overrides),
        parent_checkpoint.config,
        parent_checkpoint.path,
    )
    defaults = {**parent_config.model_dump(), "output_dir": None, "resume_from_checkpoint": None}
    config = resolve_method_options(ConfigLayers(defaults, overrides).to_config())
    encoder = load_checkpoint_encoder(parent_checkpoint, data_module.module)
    preprocessing = data_module.get_statistics(config.data).resolve_value_range(
        encoder.preprocessing, config.data.value_range, "data.value_range"
    )
    return InitialState(
        config,
        encoder.with_preprocessing(preprocessing),
        True,
        parent_checkpoint,
        teacher_encoder=_load_teacher(config, data_module),
    )


def resolve_initial_state(request: ConfigLayers, data_module: DataModule) -> InitialState:
    """Resolve a run that has not begun: a new one, or one that continues `continue_from`."""
    if parent_path := request.get_run_paths().continue_from:
        return _resolve_continued_state(request, data_module, Checkpoint.open(parent_path))
    return _resolve_new_state(request, data_module)


def load_initial_encoder(checkpoint: Checkpoint, module: nn.Module | None) -> Encoder:
    """Rebuild the encoder that the run in `checkpoint` began with, without its weights' source."""
    if (state_dict := checkpoint.metadata.initial_state_dict) is not None:
        return load_checkpoint_encoder(checkpoint, module).with_weights(state_dict)
    encoder_spec = get_encoder_spec(checkpoint)
    with fork_rng_with_seed(checkpoint.config.seed):
        return Encoder(encoder_spec.build(module), encoder_spec)


def restore_initial_state(
    config: Config, data_module: DataModule, checkpoint: Checkpoint
) -> InitialState:
    """Restore the initial state of the run in `checkpoint`, which resumes with `config`."""
    encoder = load_initial_encoder(checkpoint, data_module.module)
    pretrained = checkpoint.metadata.pretrained
    if checkpoint.version == 1 and (weights_source := get_weights_source(config.backbone)):
        # Format 1 stored no initial weights. If their source is gone, untrained weights remain.
        with suppress(UserError):
            encoder = adapt_weights(load_encoder(weights_source, config.backbone), encoder.spec)
            pretrained = True
    return InitialState(
        config,
        encoder,
        pretrained,
        resume_checkpoint=checkpoint,
        teacher_encoder=_load_teacher(config, data_module),
    )


def _run_checkpoint_round_trip(state: InitialState, module: nn.Module | None, path: Path) -> None:
    metadata = CheckpointMetadata(state.encoder.spec.to_dict(), state.config.model_dump())
    state_dict = run_sanity_check(state.config, state.encoder)
    write_checkpoint(path, {"state_dict": state_dict, METADATA_KEY: metadata.to_dict()})
    load_checkpoint_encoder(Checkpoint.open(path), module)


def check_initial_state(state: InitialState, module: nn.Module | None) -> None:
    """Embed, take a tiny step and reload a checkpoint, so that a bad config fails early."""
    try:
        with fork_rng_with_seed(0), tempfile.TemporaryDirectory() as directory:
            _run_checkpoint_round_trip(state, module, Path(directory, CHECKPOINT_FILENAME))
    except UserError:
        raise
    except Exception as error:  # A custom model or method can raise any type.
        view_sizes = [size for _, size in build_augmentation(state.config, state.encoder).views]
        raise UserError(
            f"a trial step of {state.config.method} with {state.encoder.spec.name} failed on views "
            f"of {view_sizes} px with {state.encoder.preprocessing.channels} channel(s): {error}\n"
            "Check data.image_size, backbone.name, backbone.kwargs and expander_dim."
        ) from error

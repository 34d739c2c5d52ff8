"""Resolution of a request into the `RunSpec` of a new, continued or resumed run."""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from cdssl_plugin.checkpoint import format1, format2
from cdssl_plugin.checkpoint.fingerprints import read_fingerprints
from cdssl_plugin.checkpoint.io import Checkpoint
from cdssl_plugin.checkpoint.migration import iterate_previous_configs
from cdssl_plugin.commands.digests import compute_structure_digest, compute_weights_digest
from cdssl_plugin.commands.distill import DistillationSpec
from cdssl_plugin.commands.initial_state import (
    InitialState,
    check_initial_state,
    resolve_initial_state,
    restore_initial_state,
)
from cdssl_plugin.commands.run_directory import OutputDirectory, RunDirectory
from cdssl_plugin.commands.run_spec import SELECTION_KEYS, RunSpec
from cdssl_plugin.config.identity import format_differences, get_training_settings
from cdssl_plugin.config.layers import ConfigLayers
from cdssl_plugin.config.resume import merge_resume_config, update_config
from cdssl_plugin.data.datamodule import DataModule
from cdssl_plugin.data.fingerprints import NO_FINGERPRINTS
from cdssl_plugin.data.splits import NO_IMAGE_HASHES, compute_dataset_digest
from cdssl_plugin.errors import UserError, format_list
from cdssl_plugin.methods import resolve_method_options
from cdssl_plugin.models.custom_module import has_trained_weights
from cdssl_plugin.models.data_init import initialize_from_data
from cdssl_plugin.models.factory import build_augmentation
from cdssl_plugin.models.pretrained import wrap_custom_module
from cdssl_plugin.training.distributed import DistributedContext
from cdssl_plugin.training.schedule import StepSchedule
from cdssl_plugin.utils.logging import logger


def _omit_keys(values: Mapping[str, Any], keys: Collection[str]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key not in keys}


def build_run_spec(state: InitialState, data_module: DataModule) -> RunSpec:
    """Read the images and resolve the device, the schedule and the identity for `state`."""
    config = state.config
    context = DistributedContext.from_config(config)
    stored = state.resume_checkpoint.metadata if state.resume_checkpoint else None
    inherited_hashes = NO_IMAGE_HASHES
    inherited_fingerprints = NO_FINGERPRINTS
    if state.resume_checkpoint is not None:
        inherited_hashes = state.resume_checkpoint.metadata.inherited_image_hashes
        inherited_fingerprints = read_fingerprints(state.resume_checkpoint).inherited
    elif state.parent_checkpoint and state.parent_checkpoint.is_native:
        inherited_hashes = state.parent_checkpoint.metadata.trained_image_hashes
        inherited_fingerprints = read_fingerprints(state.parent_checkpoint).trained
    if stored is None and state.teacher_encoder and state.teacher_encoder.checkpoint:
        # The student learns from the teacher, so the teacher's training images must not score.
        teacher_hashes = state.teacher_encoder.checkpoint.trained_image_hashes
        inherited_hashes = torch.cat([inherited_hashes, teacher_hashes])
    splits = data_module.get_splits(
        config,
        state.encoder.preprocessing,
        build_augmentation(config, state.encoder),
        inherited_hashes,
        inherited_fingerprints,
    )
    distillation = None
    if state.teacher_encoder is not None:
        distillation, splits = DistillationSpec.create(
            config, state.teacher_encoder, splits, context.device
        )
    if stored is not None and stored.schedule is not None:
        schedule = StepSchedule(**stored.schedule)
    else:
        schedule = StepSchedule.from_config(config, len(splits.train), context.world_size)

    identity = {
        **get_training_settings(config),
        "images": compute_dataset_digest(splits.trainval),
        "start": compute_weights_digest(state.encoder) if state.pretrained else None,
        "devices": context.world_size,
    }
    if distillation is not None:
        identity["teacher_weights"] = distillation.teacher_digest
    if data_module.module is not None:
        identity["module"] = compute_structure_digest(state.encoder)
        identity["module_weights"] = compute_weights_digest(state.encoder)
    if config.output_dir:
        directory = RunDirectory(Path(config.output_dir))
    else:
        # A script that builds an unseeded module must still find its unfinished run.
        hashed_identity = _omit_keys(identity, (*SELECTION_KEYS, "module_weights"))
        directory = RunDirectory.from_identity(config, hashed_identity)
    return RunSpec(
        config=config,
        initial_encoder=state.encoder,
        pretrained=state.pretrained,
        data_module=data_module,
        splits=splits,
        schedule=schedule,
        context=context,
        identity=identity,
        directory=directory,
        inherited_image_hashes=inherited_hashes,
        inherited_fingerprints=inherited_fingerprints,
        distillation=distillation,
        parent_checkpoint=state.parent_checkpoint,
        resume_checkpoint=state.resume_checkpoint,
    )


def find_previous_directory[Directory: OutputDirectory](
    directory_class: type[Directory],
    spec: RunSpec,
    request: ConfigLayers,
    get_identity: Callable[[RunSpec], object],
) -> tuple[Directory, RunSpec] | None:
    """Find the default directory that `request` created under the defaults of an earlier format.

    Args:
        directory_class: The kind of directory.
        spec: The result of resolving `request` with the current defaults.
        request: Its overrides are exempt from changes of defaults.
        get_identity: Returns the value that is hashed into the directory's name.

    Returns:
        The directory and `spec` with the earlier defaults, or None.
    """
    for config in iterate_previous_configs(spec.config, request.overrides):
        candidates = directory_class.find_candidates(config)
        if not candidates:  # Do not read the images again.
            continue
        state = InitialState(config, spec.initial_encoder, spec.pretrained, spec.parent_checkpoint)
        with suppress(UserError):  # The earlier defaults may not support this request.
            previous_spec = build_run_spec(state, spec.data_module)
            identity = format2.to_format2_identity(previous_spec.identity)
            hashed_identity = get_identity(replace(previous_spec, identity=identity))
            directory = directory_class.from_identity(config, hashed_identity)
            if directory in candidates:
                return directory, previous_spec
    return None


def _raise_if_different(path: Path, stored: Mapping[str, Any], current: Mapping[str, Any]) -> None:
    differences = format_differences(stored, current)
    if not differences:
        return
    message = (
        f"{path} belongs to a run with other settings:{format_list(differences)}\n"
        "It was not modified. Choose another output_dir."
    )
    if stored.get("images") != current.get("images"):
        message += " If images were lost, data.skip_corrupt=true resumes without them."
    if stored.get("module") != current.get("module"):
        message += " The given module has other layers, arguments or forward code than the run's."
    raise UserError(message)


def _check_given_module(spec: RunSpec, checkpoint: Checkpoint) -> None:
    """Check a custom module against the weights that the run in `checkpoint` began with."""
    module = spec.data_module.module
    if module is None:
        return
    if "module" not in checkpoint.metadata.identity:
        logger.warning(
            f"{checkpoint.path} has format {checkpoint.version}, which recorded no module "
            "structure. The given module is assumed to be the one that it was trained with."
        )
    if spec.config.continue_from or spec.config.backbone.weights:
        return  # The module supplies only the architecture.
    if compute_weights_digest(wrap_custom_module(module)) == spec.identity["module_weights"]:
        return
    if spec.pretrained or has_trained_weights(module):
        raise UserError(
            f"{checkpoint.path} began from other weights than those of the given module; choose "
            "another output_dir"
        )
    logger.warning(
        f"The given module has other random weights than {checkpoint.path} began with. The stored "
        "run is used; choose another output_dir to train from the given weights."
    )


def _resolve_resumed_run(state: InitialState, data_module: DataModule) -> RunSpec:
    """Build the spec of an existing run, and check what its config does not determine."""
    checkpoint = state.resume_checkpoint
    assert checkpoint is not None
    stored = checkpoint.metadata
    data = state.config.data
    format1_source = None
    if checkpoint.version == 1:
        format1_source = format1.find_stored_source(stored.identity["images"], data, data_module)
        if format1_source is not None:
            data_module.replace_source(data, format1_source)
    spec = build_run_spec(state, data_module)

    checked_keys = {"images", "devices", "module", "teacher_weights"} & stored.identity.keys()
    is_subset = torch.isin(spec.splits.trainval.image_hashes, stored.trained_image_hashes).all()
    if format1_source is not None or (data.skip_corrupt and is_subset and not stored.finished):
        checked_keys.discard("images")
    if stored.finished:
        checked_keys.discard("devices")
    _raise_if_different(
        checkpoint.path,
        {key: stored.identity[key] for key in checked_keys},
        {key: spec.identity.get(key) for key in checked_keys},
    )
    _check_given_module(spec, checkpoint)
    return spec


def _resume_from_directory(spec: RunSpec) -> RunSpec:
    """Return the spec of the run in `spec.directory`, or `spec` if there is no checkpoint."""
    signature = spec.directory.get_checkpoint_signature()
    checkpoint = spec.directory.read_checkpoint(auto_resume=spec.config.auto_resume.enabled)
    if checkpoint is None:
        return spec
    stored_weights = checkpoint.metadata.identity.get("module_weights")
    if checkpoint.metadata.finished and stored_weights != spec.identity.get("module_weights"):
        # A module with other initial weights is another run.
        identity = _omit_keys(spec.identity, SELECTION_KEYS)
        directory = RunDirectory.from_identity(spec.config, identity)
        if directory != spec.directory:
            return _resume_from_directory(replace(spec, directory=directory))
    # The stored encoder takes precedence, because a later release may build another one.
    state = restore_initial_state(spec.config, spec.data_module, checkpoint)
    resumed_spec = _resolve_resumed_run(state, spec.data_module)
    return replace(resumed_spec, directory=spec.directory, checkpoint_signature=signature)


def _resolve_in_default_directory(spec: RunSpec, request: ConfigLayers) -> RunSpec:
    if not spec.directory.is_initialized() and spec.distillation is None:
        previous = find_previous_directory(RunDirectory, spec, request, lambda run: run.identity)
        if previous is not None:
            directory, previous_spec = previous
            resumed_spec = _resume_from_directory(replace(previous_spec, directory=directory))
            if resumed_spec.resume_checkpoint is not None:
                return resumed_spec
    return _resume_from_directory(spec)


def _resolve_run_spec(request: ConfigLayers, data_module: DataModule) -> RunSpec:
    paths = request.get_run_paths()
    output_dir = paths.output_dir
    if paths.auto_resume and not (
        output_dir or paths.resume_from_checkpoint or paths.continue_from
    ):
        format1_directory = format1.find_unfinished_run(request, data_module)
        output_dir = str(format1_directory) if format1_directory else None

    checkpoint = None
    signature = None
    if output_dir:
        directory = RunDirectory(Path(output_dir))
        signature = directory.get_checkpoint_signature()
        may_resume = paths.auto_resume or bool(paths.resume_from_checkpoint)
        checkpoint = directory.read_checkpoint(auto_resume=may_resume)
    if checkpoint is None and paths.resume_from_checkpoint:
        checkpoint = Checkpoint.open(paths.resume_from_checkpoint)

    if checkpoint is None:
        state = resolve_initial_state(request, data_module)
        check_initial_state(state, data_module.module)
        spec = build_run_spec(state, data_module)
    else:
        config = merge_resume_config(request, checkpoint.config, checkpoint.path, SELECTION_KEYS)
        locations = {
            "output_dir": output_dir,
            "resume_from_checkpoint": paths.resume_from_checkpoint,
        }
        config = resolve_method_options(update_config(config, locations))
        state = restore_initial_state(config, data_module, checkpoint)
        spec = _resolve_resumed_run(state, data_module)
    if output_dir:
        return replace(spec, checkpoint_signature=signature)
    return _resolve_in_default_directory(spec, request)


def resolve_run(request: ConfigLayers, data_module: DataModule) -> RunSpec:
    """Resolve `request` into a run. Reads the images, and writes nothing.

    The run is resumed if its directory or `resume_from_checkpoint` holds a checkpoint, continued
    if `continue_from` is set, and new otherwise.

    Raises:
        UserError: If the request is invalid, or contradicts the run that it would resume.
    """
    spec = _resolve_run_spec(request, data_module)
    stored = spec.resume_checkpoint.metadata if spec.resume_checkpoint else None
    if not spec.pretrained and (stored is None or stored.initial_state_dict is None):
        initialize_from_data(spec.initial_encoder, spec.splits.train, spec.context.device)
    return spec


def refresh_run_spec(spec: RunSpec) -> RunSpec:
    """Check `spec` against a checkpoint that another process wrote after it was resolved.

    Call this while holding the directory's lock.
    """
    if spec.directory.get_checkpoint_signature() == spec.checkpoint_signature:
        return spec
    checkpoint = spec.directory.read_checkpoint(auto_resume=spec.config.auto_resume.enabled)
    if checkpoint is None:
        raise UserError(f"{spec.directory.checkpoint_path} was deleted; repeat the command")
    _raise_if_different(
        checkpoint.path,
        _omit_keys(checkpoint.metadata.identity, SELECTION_KEYS),
        _omit_keys(spec.identity, SELECTION_KEYS),
    )
    schedule = StepSchedule(**checkpoint.metadata.schedule or {})
    return replace(spec, resume_checkpoint=checkpoint, schedule=schedule)

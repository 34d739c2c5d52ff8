"""The summary that a run logs before it trains."""

from cdssl_plugin.commands.run_spec import RunSpec
from cdssl_plugin.utils.logging import logger


def _describe_images(spec: RunSpec) -> str:
    splits = spec.splits
    preprocessing = spec.initial_encoder.preprocessing
    parts = [
        f"{len(splits.train):,} images at {preprocessing.size} px",
        f"{preprocessing.channels} channel(s)",
    ]
    if preprocessing.value_range:
        parts.append("values from {:g} to {:g}".format(*preprocessing.value_range))
    if splits.train.is_streamed:
        parts.append("streamed from disk")
    parts.append(f"{splits.num_classes} classes" if splits.num_classes else "no labels")
    return ", ".join(parts)


def _describe_training(spec: RunSpec) -> str:
    config = spec.config
    context = spec.context
    limits = []
    if config.max_minutes:
        limits.append(f"{config.max_minutes:g} min")
    if config.max_epochs or config.max_steps:
        limits.append(f"{spec.schedule.epochs} epochs ({spec.schedule.steps:,} steps)")
    return (
        f"{spec.initial_encoder.spec.name}, {' or at most '.join(limits)}, "
        f"batch {spec.schedule.global_batch} on {context.world_size} x {context.device.type} "
        f"({context.precision}), {config.optimizer.name}, "
        f"effective learning rate {config.optimizer.lr:g}"
    )


def _describe_custom_module(spec: RunSpec) -> str:
    if spec.config.adapt.enabled:
        return (
            "The given module is treated as pretrained, and is adapted; "
            'adapt={"enabled": False} trains it with the recipe instead.'
        )
    return (
        f"The given module is treated as {'pretrained' if spec.pretrained else 'untrained'}, and "
        'is trained with the recipe; adapt={"enabled": True} adapts pretrained weights instead.'
    )


def _describe_adaptation(spec: RunSpec) -> str:
    config = spec.config
    frozen_names = spec.frozen_parameter_names
    names = [name for name, _ in spec.initial_encoder.backbone.named_parameters()]
    first_trained_name = next((name for name in names if name not in frozen_names), "the head")
    parts = [f"training from {first_trained_name} on"]
    if config.adapt.freeze_batchnorm:
        parts.append("BatchNorm's statistics frozen")
    if config.adapt.relative_lr:
        parts.append("each tensor's learning rate scaled by its RMS")
    parts.append("a new head" if config.head else "no head")
    crop = config.augmentations[0].rrc
    parts.append(f"crops from {crop.crop_min_scale if crop.enabled else 1:.0%} of the area")
    return f"Adapting pretrained weights: {', '.join(parts)}"


def log_run_summary(spec: RunSpec) -> None:
    """Log the images, the model, the length and the directory of a run."""
    config = spec.config
    logger.info(f"{config.name} on {config.recipe.name}: {_describe_images(spec)}")
    logger.info(_describe_training(spec))
    if spec.data_module.module is not None:
        logger.info(_describe_custom_module(spec))
    if config.adapt.enabled:
        logger.info(_describe_adaptation(spec))
    if spec.resume_checkpoint is None:
        logger.info(f"Writing to {spec.directory.path}")
    else:
        epoch_count = len(spec.resume_checkpoint.metadata.history)
        logger.info(f"Resuming after epoch {epoch_count} in {spec.directory.path}")

"""TensorBoard and Weights & Biases."""

import importlib
from types import ModuleType

from cdssl_plugin.config.identity import hash_settings
from cdssl_plugin.errors import UserError
from cdssl_plugin.training.callbacks.base import Callback
from cdssl_plugin.training.spec import TrainingSpec
from cdssl_plugin.training.state import TrainingState


def _import_optional(module_name: str, package_name: str) -> ModuleType:
    try:
        return importlib.import_module(module_name)
    except ImportError:
        raise UserError(
            f"{package_name}.enabled needs its package: pip install {package_name}"
        ) from None


class TensorBoardLogger(Callback):
    """Writes each epoch's row to the subdirectory `tensorboard` of the run."""

    def __init__(self, spec: TrainingSpec) -> None:
        tensorboard = _import_optional("torch.utils.tensorboard", "tensorboard")
        self._writer = tensorboard.SummaryWriter(spec.output_directory / "tensorboard")

    def on_epoch_end(self, state: TrainingState) -> None:
        for name, value in state.history[-1].items():
            self._writer.add_scalar(name, value, state.step)

    def close(self) -> None:
        self._writer.close()


class WandbLogger(Callback):
    """Logs each epoch's row to one W&B run for each output directory."""

    def __init__(self, spec: TrainingSpec) -> None:
        options = spec.config.wandb
        self._run = _import_optional("wandb", "wandb").init(
            project=options.project,
            entity=options.entity,
            mode="offline" if options.offline else None,
            name=spec.config.name,
            id=hash_settings(str(spec.output_directory.resolve())),
            dir=spec.output_directory,
            config=spec.config.model_dump(),
            resume=None if options.offline else "allow",
            reinit="create_new",
        )

    def on_epoch_end(self, state: TrainingState) -> None:
        self._run.log(state.history[-1])

    def close(self) -> None:
        self._run.finish()

"""Safe reading and atomic writing of checkpoints, native or from solo-learn."""

import io
import pickle
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from cdssl_plugin.checkpoint.metadata import CheckpointMetadata
from cdssl_plugin.checkpoint.migration import migrate_config
from cdssl_plugin.config.resume import update_config
from cdssl_plugin.config.schema import Config
from cdssl_plugin.data.splits import NO_IMAGE_HASHES
from cdssl_plugin.errors import UserError
from cdssl_plugin.utils.io import atomic_write, check_format_version, read_json
from cdssl_plugin.utils.logging import logger

CHECKPOINT_FILENAME = "last.ckpt"
METADATA_KEY = "cdssl"
"""The key of the `CheckpointMetadata` in a checkpoint."""

# solo-learn stores AdamW's betas as Hydra config objects in the optimizer state, and published
# checkpoints such as DINO's store their command-line arguments.
_STUBBED_CLASS_NAMES = (
    "argparse.Namespace",
    "omegaconf.listconfig.ListConfig",
    "omegaconf.dictconfig.DictConfig",
    "omegaconf.base.ContainerMetadata",
    "omegaconf.base.Metadata",
    "omegaconf.nodes.AnyNode",
    "typing.Any",
    "collections.defaultdict",
    "builtins.list",
    "builtins.dict",
    "builtins.int",
)


class _UnpicklingStub:
    """Replaces a pickled object that is not needed and must not be constructed."""

    def __init__(self, *args: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Read the tensors and plain values in `path`, without executing pickled code."""
    if not path.is_file():
        raise UserError(f"there is no checkpoint file at {path.absolute()}")
    try:
        with torch.serialization.safe_globals(
            [(_UnpicklingStub, name) for name in _STUBBED_CLASS_NAMES]
        ):
            content = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise UserError(
            f"{path} is not a checkpoint of tensors and plain values, so it was not loaded"
        ) from None
    except (RuntimeError, EOFError, OSError, KeyError, IndexError, UnicodeError):
        raise UserError(f"{path} is damaged, truncated or not a checkpoint") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} holds a {type(content).__name__}, not a checkpoint")
    check_format_version(content.get(METADATA_KEY, {}), path)
    return content


def write_checkpoint(path: Path, content: dict[str, Any]) -> None:
    """Replace the file at `path` atomically."""
    # Serialize in memory, because torch reports a full disk as an internal error.
    buffer = io.BytesIO()
    torch.save(content, buffer)
    with atomic_write(path) as file:
        file.write(buffer.getbuffer())


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint that has been read into memory."""

    path: Path
    content: dict[str, Any]

    @classmethod
    def open(cls, path: str | Path) -> Self:
        """Read the checkpoint at `path`."""
        return cls(Path(path), read_checkpoint(Path(path)))

    @property
    def is_native(self) -> bool:
        """Whether `cdssl pretrain` wrote it. Only then does it have `metadata` and a `config`."""
        return bool(self.content.get(METADATA_KEY))

    @cached_property
    def metadata(self) -> CheckpointMetadata:
        """The run's description."""
        if not self.is_native:
            raise UserError(
                f"{self.path} was not written by `cdssl pretrain`, so it cannot be resumed or "
                "continued. To start from its weights, pass it as backbone.weights"
            )
        try:
            return CheckpointMetadata.from_dict(self.content[METADATA_KEY])
        except TypeError as error:
            raise UserError(f"the metadata in {self.path} is incomplete: {error}") from None

    @property
    def version(self) -> int | None:
        """The format version; None if the checkpoint is not native."""
        return self.metadata.format_version if self.is_native else None

    @property
    def trained_image_hashes(self) -> Tensor:
        """The images that the weights were trained on or selected with; empty if unknown."""
        return self.metadata.trained_image_hashes if self.is_native else NO_IMAGE_HASHES

    @cached_property
    def arguments(self) -> dict[str, Any]:
        """The pretraining config as stored: in the metadata, or in solo-learn's args.json."""
        if self.is_native:
            return self.metadata.config
        arguments_path = self.path.with_name("args.json")
        if not arguments_path.is_file():
            raise UserError(
                f"{self.path} does not describe its encoder, and its directory has no args.json"
            )
        return read_json(arguments_path)

    @cached_property
    def config(self) -> Config:
        """The pretraining config, migrated to the current format."""
        config = migrate_config(self.metadata.config, self.metadata.format_version)
        image_size = self.metadata.encoder["preprocessing"]["size"]
        return update_config(config, {"data.image_size": image_size})

    def check_complete(self) -> None:
        """Check that the weights are a run's final result, before they are given to a user.

        Logs a warning for a partly trained checkpoint.

        Raises:
            UserError: If the checkpoint is the latest of an adaptation that has not yet validated
                its weights against the pretrained ones.
        """
        if not self.is_native:
            return
        metadata = self.metadata
        arguments = ["cdssl", "pretrain", f"output_dir={self.path.parent}"]
        if "." in metadata.config["method"]:
            arguments.append(f"method={metadata.config['method']}")
        remedy = f"To finish the run, repeat its original call or run: {shlex.join(arguments)}"
        is_epoch_snapshot = self.path.match("epoch-*.ckpt")
        if metadata.awaits_selection and not is_epoch_snapshot:
            raise UserError(
                f"{self.path} holds adapted weights that have not been validated against the "
                f"pretrained weights, and may be worse. {remedy}"
            )
        keeps_projection = metadata.config.get("distillation", {}).get("keep_projection")
        if keeps_projection and metadata.projection is None and not is_epoch_snapshot:
            raise UserError(f"{self.path} does not yet hold the teacher's projection. {remedy}")
        if metadata.awaits_selection or not metadata.finished:
            logger.warning(
                f"{self.path} holds the weights after epoch {len(metadata.history)}, which are not "
                f"the final result of its run. {'' if is_epoch_snapshot else remedy}".rstrip()
            )

    def save_updated(
        self, metadata: CheckpointMetadata, backbone_state_dict: Mapping[str, Tensor]
    ) -> Self:
        """Overwrite the file with new `metadata` and backbone tensors, and return the result."""
        tensors = {f"backbone.{key}": value for key, value in backbone_state_dict.items()}
        content = {
            **self.content,
            "state_dict": {**self.content["state_dict"], **tensors},
            METADATA_KEY: metadata.to_dict(),
        }
        write_checkpoint(self.path, content)
        return replace(self, content=content)

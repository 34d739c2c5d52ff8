"""The fingerprints of a run's images, by which evaluation recognizes near duplicates of them.

A fingerprint is a thumbnail, so it is stored beside the checkpoint and not in it: sharing the
checkpoint must not disclose the images.
"""

from typing import NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor

from cdssl_plugin.checkpoint.io import Checkpoint
from cdssl_plugin.data.fingerprints import NO_FINGERPRINTS

FINGERPRINTS_FILENAME = "fingerprints.safetensors"


class RunFingerprints(NamedTuple):
    """Thumbnails of shape (n, 16, 16), in no particular order.

    Attributes:
        inherited: Those of the images that the initial weights were trained on.
        trained: Those of all images that the run's weights were trained on or selected with.
    """

    inherited: Tensor = NO_FINGERPRINTS
    trained: Tensor = NO_FINGERPRINTS

    def serialize(self, trained_image_hashes: Tensor) -> bytes:
        """Return the file's content. The hashes identify the checkpoints that it belongs to."""
        tensors = {**self._asdict(), "trained_image_hashes": trained_image_hashes}
        return save({name: tensor.clone() for name, tensor in tensors.items()})


def read_fingerprints(checkpoint: Checkpoint) -> RunFingerprints:
    """Read the fingerprints beside `checkpoint`, or return none if its directory lacks them."""
    try:
        tensors = load_file(checkpoint.path.with_name(FINGERPRINTS_FILENAME))
    except (OSError, SafetensorError):
        return RunFingerprints()
    if not torch.equal(tensors.pop("trained_image_hashes"), checkpoint.trained_image_hashes):
        return RunFingerprints()
    return RunFingerprints(**tensors)

"""Training batches, each a function of the seed, the batch index and the rank alone.

A resumed run therefore sees the batches of an uninterrupted one, and compared methods see the
same views.
"""

from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.utils.data import Dataset

from cdssl_plugin.augmentations.multi_view import Batch, MultiViewAugmentation
from cdssl_plugin.data.dataset import ImageDataset
from cdssl_plugin.errors import UserError
from cdssl_plugin.utils.seeding import create_generator


def raise_if_error(batch: Batch | UserError) -> Batch:
    """Return `batch`, or raise the error that a worker returned in its place."""
    if isinstance(batch, UserError):
        raise batch
    return batch


@dataclass
class BatchDataset(Dataset):
    """The batches of one rank, indexed across all epochs so that workers start only once."""

    images: ImageDataset
    augmentation: MultiViewAugmentation
    batch_size: int
    batches_per_epoch: int
    seed: int
    rank: int = 0
    world_size: int = 1
    _permutations: dict[int, Tensor] = field(default_factory=dict)

    def get_sample_indices(self, batch_index: int) -> Tensor:
        """Return the indices into `images` of a batch, of shape (batch_size,)."""
        epoch, index_in_epoch = divmod(batch_index, self.batches_per_epoch)
        if epoch not in self._permutations:
            generator = create_generator(self.seed, epoch)
            self._permutations = {epoch: torch.randperm(len(self.images), generator=generator)}
        start = (index_in_epoch * self.world_size + self.rank) * self.batch_size
        # The indices wrap around only if images were lost after the run began.
        indices = torch.arange(start, start + self.batch_size) % len(self.images)
        return self._permutations[epoch][indices]

    def create_generator(self, batch_index: int) -> torch.Generator:
        """Return the generator of a batch's augmentation parameters."""
        return create_generator(self.seed, batch_index, self.rank)

    def __getitem__(self, batch_index: int) -> Batch | UserError:
        """Return a batch. An error is returned, since a worker would wrap it in a traceback."""
        try:
            images, labels = self.images.load_training_batch(self.get_sample_indices(batch_index))
        except UserError as error:
            return error
        return self.augmentation.create_batch(images, labels, self.create_generator(batch_index))

    def get_batch(self, batch_index: int) -> Batch:
        """Return a batch, or raise `UserError` if its images can no longer be read."""
        return raise_if_error(self[batch_index])

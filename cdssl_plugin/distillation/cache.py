"""A teacher's embeddings on disk, by image hash."""

from dataclasses import dataclass
from pathlib import Path

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from cdssl_plugin.utils.io import atomic_write
from cdssl_plugin.utils.logging import logger


@dataclass(frozen=True)
class EmbeddingCache:
    """A directory of immutable shards, which several runs can read and extend at once."""

    directory: Path

    def read_into(self, embeddings: Tensor, image_hashes: Tensor) -> Tensor:
        """Fill the rows of `embeddings` that the cache holds.

        Args:
            embeddings: The output, of shape (n, features).
            image_hashes: The sorted and distinct hash of each row, of shape (n,).

        Returns:
            The (n,) mask of the rows that were filled.
        """
        is_cached = torch.zeros(len(image_hashes), dtype=torch.bool)
        for path in sorted(self.directory.glob("*.safetensors")):
            try:
                with safe_open(path, "pt") as shard:
                    shard_hashes = shard.get_tensor("image_hashes")
                    rows = torch.searchsorted(image_hashes, shard_hashes)
                    is_requested = (
                        image_hashes[rows.clamp(max=len(image_hashes) - 1)] == shard_hashes
                    )
                    if is_requested.any():
                        rows = rows[is_requested]
                        embeddings[rows] = shard.get_tensor("embeddings")[is_requested]
                        is_cached[rows] = True
            except SafetensorError as error:
                logger.warning(f"ignoring the damaged cache file {path}: {error}")
        return is_cached

    def write(self, embeddings: Tensor, image_hashes: Tensor) -> None:
        """Add the (n, features) `embeddings` of the (n,) `image_hashes` as one shard."""
        name = xxhash.xxh3_64_hexdigest(image_hashes.numpy().tobytes())
        with atomic_write(self.directory / f"{name}.safetensors") as file:
            file.write(save({"image_hashes": image_hashes, "embeddings": embeddings}))

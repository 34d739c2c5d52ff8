"""The frozen teacher, and its embeddings of a run's images."""

import math
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice

import numpy as np
import torch
from torch import Tensor, nn

from cdssl_plugin.config.schema import Config
from cdssl_plugin.data.dataset import ImageDataset
from cdssl_plugin.data.statistics import DatasetStats
from cdssl_plugin.distillation.cache import EmbeddingCache
from cdssl_plugin.errors import UserError
from cdssl_plugin.evaluation.features import LabeledEmbeddings
from cdssl_plugin.evaluation.runtime import track_progress
from cdssl_plugin.models.backbones import CUSTOM_MODULE_PREFIX, get_patch_size
from cdssl_plugin.models.encoder import Encoder
from cdssl_plugin.models.pretrained import load_encoder, resize_encoder, wrap_custom_module
from cdssl_plugin.utils.device import has_bfloat16
from cdssl_plugin.utils.logging import logger

# A teacher that was published for larger inputs, such as DINOv2 at 518 px, is run at the student's
# size instead, up to `_MAX_REDUCED_SIZE`.
_MAX_PUBLISHED_SIZE = 256
_MAX_REDUCED_SIZE = 168
_CPU_SHARD_SIZE = 256
_GPU_SHARD_SIZE = 8192


def load_teacher_encoder(config: Config, module: nn.Module | None, stats: DatasetStats) -> Encoder:
    """Load `config.teacher` with its own preprocessing.

    Args:
        config: The run's config, with `data.image_size` resolved.
        module: The teacher, if it was given as a Python object.
        stats: The statistics of the training images.
    """
    assert config.teacher is not None and config.data.image_size is not None
    if module is not None:
        encoder = module if isinstance(module, Encoder) else wrap_custom_module(module)
    elif config.teacher.startswith(CUSTOM_MODULE_PREFIX):
        class_name = config.teacher.removeprefix(CUSTOM_MODULE_PREFIX)
        raise UserError(f"the run's teacher is a {class_name}: pass it as teacher= in Python")
    else:
        encoder = load_encoder(config.teacher)
    size = config.distillation.teacher_size or encoder.preprocessing.size
    is_resizable = config.distillation.teacher_size is None and not encoder.spec.is_custom
    if is_resizable and size > _MAX_PUBLISHED_SIZE:
        patch_size = get_patch_size(encoder.backbone)
        size = patch_size * math.ceil(min(config.data.image_size, _MAX_REDUCED_SIZE) / patch_size)
    encoder = resize_encoder(encoder, size)
    if encoder.preprocessing.channels != stats.channels and (
        {encoder.preprocessing.channels, stats.channels} != {1, 3}
    ):
        raise UserError(
            f"teacher={config.teacher} takes {encoder.preprocessing.channels} channel(s), but the "
            f"images have {stats.channels}. recipe=fast trains on them without a teacher"
        )
    preprocessing = stats.resolve_value_range(
        encoder.preprocessing, config.data.value_range, "data.value_range"
    )
    return encoder.with_preprocessing(preprocessing)


def compute_embedding_dim(encoder: Encoder) -> int:
    """Return the length of `encoder`'s embeddings, from one forward pass."""
    size = encoder.preprocessing.size
    image = np.zeros((size, size, encoder.preprocessing.channels), np.uint8)
    return encoder.embed_preprocessed([image], 1, torch.device("cpu")).shape[1]


@dataclass(frozen=True, eq=False)
class Teacher:
    """A frozen encoder that embeds each image once.

    Attributes:
        encoder: The network and its preprocessing.
        cache: Holds this teacher's embeddings, and no other's.
        device: Where it runs, in bfloat16 if that device supports it.
    """

    encoder: Encoder
    cache: EmbeddingCache
    device: torch.device

    @cached_property
    def embedding_dim(self) -> int:
        return compute_embedding_dim(self.encoder)

    def extract_features(self, images: ImageDataset) -> LabeledEmbeddings:
        """Return the embeddings of all `images` on the CPU, computing those not yet cached."""
        image_hashes, inverse_indices = images.image_hashes.unique(return_inverse=True)
        embeddings = torch.empty(len(image_hashes), self.embedding_dim)
        missing_rows = (~self.cache.read_into(embeddings, image_hashes)).nonzero()[:, 0]
        if len(missing_rows):
            image_indices = torch.empty_like(image_hashes)
            image_indices[inverse_indices] = torch.arange(len(images))
            embeddings[missing_rows] = self._compute(images.select(image_indices[missing_rows]))
        return LabeledEmbeddings(embeddings[inverse_indices], images.labels, images.group_ids)

    def _compute(self, images: ImageDataset) -> Tensor:
        """Embed `images` from their files, and cache each shard so that a stopped pass resumes."""
        preprocessing = self.encoder.preprocessing
        logger.info(
            f"The teacher embeds {len(images):,} images at {preprocessing.size} px, once, into "
            f"{self.cache.directory}"
        )
        loader = replace(
            images.loader, preprocessing=preprocessing, crop_scale=None, skip_corrupt=False
        )
        all_views = replace(images, loader=loader, cache={}).iterate_eval_images()
        views = (v for v in track_progress(all_views, len(images), "Teacher") if v is not None)
        shard_size = _CPU_SHARD_SIZE if self.device.type == "cpu" else _GPU_SHARD_SIZE
        shards = []
        for image_hashes in images.image_hashes.split(shard_size):
            use_bfloat16 = has_bfloat16(self.device)
            with (
                torch.autocast(self.device.type, torch.bfloat16) if use_bfloat16 else nullcontext()
            ):
                shard_views = islice(views, len(image_hashes))
                shards.append(
                    self.encoder.embed_preprocessed(shard_views, len(image_hashes), self.device)
                )
            self.cache.write(shards[-1], image_hashes.clone())
        return torch.cat(shards)

"""A backbone with its preprocessing, and batched inference."""

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import batched
from typing import Any, Literal, overload

import numpy as np
import torch
from torch import Tensor, nn

from cdssl_plugin.checkpoint.io import Checkpoint
from cdssl_plugin.data.dataset import ImageLoader, report_decode_errors
from cdssl_plugin.data.decoding import ImageDecodeError, decode_image
from cdssl_plugin.data.layout import Layout
from cdssl_plugin.data.preprocessing import Normalize, Preprocessing
from cdssl_plugin.data.sources import ImageInput, ImageSource
from cdssl_plugin.data.statistics import DatasetStats
from cdssl_plugin.errors import DivergenceError, UserError
from cdssl_plugin.models.backbones import EncoderSpec
from cdssl_plugin.utils.device import (
    resolve_device,
    resolve_memory_format,
    set_cudnn_flags,
    use_onednn_linear,
)
from cdssl_plugin.utils.logging import create_progress_bar

_MIN_BATCH_SIZE = 4
_MAX_CPU_BATCH_SIZE = 256
_MAX_CPU_BATCH_PIXELS = 2**18
_MAX_GPU_BATCH_SIZE = 2048
_MAX_GPU_BATCH_PIXELS = 2**23
_MAX_BUFFERED_VALUES = 2**24


def get_inference_batch_size(image_size: int, device: torch.device) -> int:
    """Return a batch size whose activations fit a CPU's cache, or that saturates a GPU."""
    if device.type == "cpu":
        batch_size = min(_MAX_CPU_BATCH_SIZE, _MAX_CPU_BATCH_PIXELS // image_size**2)
    else:
        batch_size = min(_MAX_GPU_BATCH_SIZE, _MAX_GPU_BATCH_PIXELS // image_size**2)
    return max(_MIN_BATCH_SIZE, batch_size)


def _check_output(output: object) -> Tensor:
    """Return a backbone's output, which must have the shape (n, features)."""
    if isinstance(output, Tensor) and output.ndim == 2:
        return output
    if isinstance(output, Tensor):
        actual = f"shape {tuple(output.shape)}"
        remedy = "Pool it: end a CNN in nn.AdaptiveAvgPool2d(1) and nn.Flatten()"
    else:
        actual = f"a {type(output).__name__}"
        remedy = "Wrap it in a module whose forward returns only the features"
    raise UserError(f"model: expected one output of shape (n, features), got {actual}. {remedy}")


def _gather_on_cpu(batches: Iterable[Tensor]) -> Iterator[Tensor]:
    """Copy `batches` to the CPU in large chunks, since every copy synchronizes a GPU."""
    pending: list[Tensor] = []
    value_count = 0
    for batch in batches:
        pending.append(batch)
        value_count += batch.numel()
        if value_count >= _MAX_BUFFERED_VALUES:
            yield torch.cat(pending).cpu()
            pending.clear()
            value_count = 0
    if pending:
        yield torch.cat(pending).cpu()


class Encoder(nn.Module):
    """A backbone with its preprocessing, in evaluation mode.

    Attributes:
        backbone: The network, which takes normalized input.
        spec: The backbone's name and arguments, and the preprocessing.
        checkpoint: The checkpoint that the encoder was loaded from, if any.
    """

    def __init__(
        self, backbone: nn.Module, spec: EncoderSpec, checkpoint: Checkpoint | None = None
    ) -> None:
        super().__init__()
        self.backbone = backbone
        self.spec = spec
        self.checkpoint = checkpoint
        self.normalize = Normalize(spec.preprocessing)
        self.eval()

    @property
    def preprocessing(self) -> Preprocessing:
        return self.spec.preprocessing

    @property
    def config(self) -> dict[str, Any]:
        """The stored pretraining config, which is empty for published weights."""
        return self.checkpoint.arguments if self.checkpoint else {}

    def with_preprocessing(self, preprocessing: Preprocessing) -> "Encoder":
        """Return an encoder that shares this backbone and uses `preprocessing`."""
        spec = replace(self.spec, preprocessing=preprocessing)
        return Encoder(self.backbone, spec, self.checkpoint)

    def with_crop_mode(self, crop_mode: str | None) -> "Encoder":
        """Return an encoder that shares this backbone and fits images to its input differently.

        Args:
            crop_mode: "center" crops, "squash" resizes each edge separately and "border" pads.
                None keeps the current mode.
        """
        return self.with_preprocessing(self.preprocessing.with_crop_mode(crop_mode))

    def with_weights(self, state_dict: Mapping[str, Tensor]) -> "Encoder":
        """Return a copy whose backbone has the tensors of the partial `state_dict`."""
        backbone = copy.deepcopy(self.backbone)
        backbone.load_state_dict({**backbone.state_dict(), **state_dict})
        return Encoder(backbone, self.spec, self.checkpoint)

    def transform(self, image: ImageInput, *, value_range: Sequence[float] | None = None) -> Tensor:
        """Convert one image to the input of `forward`.

        Args:
            image: A path, a Pillow image, an array or a tensor.
            value_range: As for `embed`.

        Returns:
            A float32 tensor of shape (channels, size, size) with values in [0, 1].
        """
        pixels = decode_image(image, "the image", channel_count=self.preprocessing.channels)
        source = ImageSource.from_images([pixels], layout="channels_last")
        preprocessing = DatasetStats(source).resolve_value_range(
            self.preprocessing, value_range, "value_range"
        )
        pixels = preprocessing.resize_and_crop(preprocessing.convert_channels_and_range(pixels))
        return torch.from_numpy(pixels.astype(np.float32)).permute(2, 0, 1) / 255

    def forward(self, pixels: Tensor) -> Tensor:
        """Normalize and encode a batch.

        Args:
            pixels: Shape (n, channels, size, size), as floats in [0, 1] or as uint8.

        Returns:
            Embeddings of shape (n, features).
        """
        return self.backbone(self.normalize(pixels * 255 if pixels.is_floating_point() else pixels))

    @overload
    def embed(
        self, images: ImageInput, *, return_paths: Literal[False] = False, **options: Any
    ) -> np.ndarray: ...

    @overload
    def embed(
        self, images: ImageInput, *, return_paths: Literal[True], **options: Any
    ) -> tuple[np.ndarray, list[str]]: ...

    def embed(  # type: ignore[misc]  # the overloads abbreviate the options
        self,
        images: ImageInput,
        *,
        return_paths: bool = False,
        crop_mode: str | None = None,
        layout: Layout | None = None,
        value_range: Sequence[float] | None = None,
        accelerator: str = "auto",
        num_workers: int | None = None,
    ) -> np.ndarray | tuple[np.ndarray, list[str]]:
        """Compute the embeddings of images of any size.

        Args:
            images: A directory, one image, a list of files or images, an array or tensor of
                images, or a torch Dataset, whose targets are ignored.
            return_paths: Whether to also return the file of each row.
            crop_mode: "center", "squash" or "border". Defaults to the encoder's own.
            layout: "channels_first" or "channels_last", for arrays whose shape fits both.
            value_range: Values of black and white in images that are not 8-bit, if they differ
                from those of the training images.
            accelerator: "auto", "cpu", "cuda" or "mps".
            num_workers: Number of decoding processes. Defaults to the number of cores.

        Returns:
            A float32 array of shape (n, features), with n = 1 for a single image. With
            `return_paths`, also a list of n paths, in which an image without a file is "image i".

        Raises:
            UserError: If an image cannot be read, or the images are in another value scale.
        """
        source = ImageSource.from_images(
            images, layout=layout, channel_count=self.preprocessing.channels, ignore_labels=True
        )
        embeddings, indices = self.with_crop_mode(crop_mode).embed_source(
            source, value_range, resolve_device(accelerator), num_workers
        )
        if return_paths:
            return embeddings, [source.get_name(index) for index in indices]
        return embeddings

    def embed_source(
        self,
        source: ImageSource,
        value_range: Sequence[float] | None,
        device: torch.device,
        num_workers: int | None,
        skip_corrupt: bool = False,
    ) -> tuple[np.ndarray, list[int]]:
        """Return the embeddings of the readable images, and their indices in `source`."""
        preprocessing = DatasetStats(source).resolve_value_range(
            self.preprocessing, value_range, "value_range"
        )
        loader = ImageLoader(source, preprocessing, None, num_workers)
        indices: list[int] = []
        errors: list[ImageDecodeError] = []

        def read_images() -> Iterator[np.ndarray]:
            for index, image in enumerate(
                loader.map_rows(loader.load_eval_image, range(len(source)))
            ):
                if isinstance(image, ImageDecodeError):
                    errors.append(image)
                elif skip_corrupt or not errors:  # after an error, only collect further errors
                    indices.append(index)
                    yield image

        embeddings = self.embed_preprocessed(read_images(), len(source), device)
        report_decode_errors(errors, skip_corrupt and bool(indices), "skip_corrupt")
        return embeddings.numpy(), indices

    def _encode_batches(
        self, images: Iterable[np.ndarray], max_count: int, device: torch.device
    ) -> Iterator[Tensor]:
        """Yield the embeddings of each batch on `device`, computed by a copy of the backbone."""
        memory_format = resolve_memory_format(device)
        model: Any = Encoder(copy.deepcopy(self.backbone), self.spec)
        model.to(device, torch.float32, memory_format=memory_format)
        batch_size = get_inference_batch_size(self.preprocessing.size, device)
        is_cuda = device.type == "cuda"
        with create_progress_bar(total=max_count, desc="Embedding", unit="img", delay=1) as bar:
            for batch in batched(images, batch_size):  # noqa: B911 (no `strict` in Python 3.12)
                pixels = torch.from_numpy(np.stack(batch))
                pixels = pixels.pin_memory() if is_cuda else pixels
                pixels = pixels.to(device, non_blocking=is_cuda).permute(0, 3, 1, 2)
                inputs = model.normalize(pixels).contiguous(memory_format=memory_format)
                # A slice such as the class token would keep the whole activation in memory.
                yield _check_output(model.backbone(inputs)).clone()
                bar.update(len(batch))

    def embed_preprocessed(
        self, images: Iterable[np.ndarray], max_count: int, device: torch.device
    ) -> Tensor:
        """Embed preprocessed images in float32, with cuDNN's TF32 disabled.

        Args:
            images: Arrays of shape (size, size, channels) with values in [0, 255].
            max_count: Upper bound on the number of images.
            device: Device for the forward passes.

        Returns:
            A CPU tensor of shape (n, features).
        """
        embeddings = torch.empty(0, 0)
        row_count = 0
        with torch.no_grad(), set_cudnn_flags(allow_tf32=False), use_onednn_linear(device):
            for chunk in _gather_on_cpu(self._encode_batches(images, max_count, device)):
                if not chunk.isfinite().all():
                    raise DivergenceError("the encoder returned embeddings that are not finite")
                if row_count == 0:
                    embeddings = torch.empty(max_count, chunk.shape[1])
                embeddings[row_count : row_count + len(chunk)] = chunk
                row_count += len(chunk)
        return embeddings[:row_count]

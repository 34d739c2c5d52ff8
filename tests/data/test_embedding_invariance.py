"""The same images give the same embeddings or a UserError, however they are passed."""

import itertools
import random
from pathlib import Path

import h5py
import numpy as np
import pytest
import tifffile
import torch
from torch.utils.data import TensorDataset

import cdssl_plugin
from tests.helpers import create_image, write_image_folder

CASE_COUNT = 120
SHAPES = [(16, 16), (24, 18), (9, 40)]
IMAGE_COUNTS = [1, 2, 3, 4, 16]
LAYOUTS = {"channels_last": (0, 1, 2, 3), "channels_first": (0, 3, 1, 2)}
SCALES = {
    "uint8": lambda images: images,
    "int16": lambda images: images.astype(np.int16),
    "int64": lambda images: images.astype(np.int64),
    "uint16": lambda images: images.astype(np.uint16) * 257,
    "uint16_12_bit": lambda images: images.astype(np.uint16) * 16,
    "float16_unit": lambda images: (images / 255).astype(np.float16),
    "float32_unit": lambda images: images / np.float32(255),
    "float32_255": lambda images: images.astype(np.float32),
    "float64_unit": lambda images: images / 255,
    "float32_signed": lambda images: images / np.float32(127.5) - 1,
    "float32_normalized": lambda images: ((images / 255 - 0.45) / 0.225).astype(np.float32),
}


def save_npy(images, name):
    np.save(f"{name}.npy", images)
    return f"{name}.npy"


def save_npz(images, name):
    np.savez(f"{name}.npz", x=images, y=np.arange(len(images)))
    return f"{name}.npz"


def save_tiffs(images, name):
    Path(name).mkdir()
    planar_config = "separate" if images.shape[1] == 3 else "contig"
    for index, image in enumerate(images):
        path = f"{name}/{index:02}.tif"
        tifffile.imwrite(path, image, photometric="rgb", planarconfig=planar_config)
    return name


def create_h5py_dataset(images, name):
    return h5py.File.in_memory().create_dataset(name, data=images)


CONTAINERS = {
    "array": lambda images, _: images,
    "fortran_array": lambda images, _: np.asfortranarray(images),
    "big_endian_array": lambda images, _: images.astype(images.dtype.newbyteorder(">")),
    "tensor": lambda images, _: torch.from_numpy(images),
    "bare_image": lambda images, _: images[0] if len(images) == 1 else tuple(images),
    "array_list": lambda images, _: list(images),
    "tensor_generator": lambda images, _: (torch.from_numpy(image) for image in images),
    "nested_lists": lambda images, _: images.tolist(),
    "pair": lambda images, _: (images, np.arange(len(images))),
    "dict_items": lambda images, _: [{"image": image, "label": {}} for image in images],
    "dataset": lambda images, _: TensorDataset(torch.from_numpy(images), torch.from_numpy(images)),
    "h5py": create_h5py_dataset,
    "npy": save_npy,
    "npz": save_npz,
    "tiff_directory": save_tiffs,
}


@pytest.fixture(scope="module")
def encoder(trained):
    return cdssl_plugin.load(trained)


def embed(encoder, images, **options):
    return encoder.embed(images, accelerator="cpu", num_workers=0, **options)


def test_same_images_give_same_embeddings_or_user_error(encoder):
    cases = list(itertools.product(SHAPES, IMAGE_COUNTS, LAYOUTS, SCALES, CONTAINERS))
    accepted_scales = set()
    for number, case in enumerate(random.Random(0).sample(cases, CASE_COUNT)):
        size, image_count, layout, scale, container = case
        images = np.stack([create_image(index, number, size) for index in range(image_count)])
        converted = SCALES[scale](images).transpose(LAYOUTS[layout])
        try:
            embeddings = embed(encoder, CONTAINERS[container](converted, f"case{number}"))
        except cdssl_plugin.UserError as error:
            assert scale != "uint8" and "value_range" in str(error), case
            continue
        accepted_scales.add(scale)
        np.testing.assert_allclose(embeddings, embed(encoder, images), atol=1e-5, err_msg=str(case))
    assert accepted_scales >= {"uint8", "int64", "uint16", "float32_unit", "float32_255"}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
def test_single_image_gives_one_embedding(encoder, layout, convert):
    images = np.stack([create_image(size=(24, 18))])
    image = convert(images.transpose(LAYOUTS[layout])[0])
    np.testing.assert_array_equal(embed(encoder, image), embed(encoder, images))


def test_paths_come_with_the_rows(encoder):
    write_image_folder("in", ["Grape", "Grape White", "Grape-2"], 2)
    embeddings, paths = embed(encoder, "in", return_paths=True)
    assert sorted(paths) == sorted(map(str, Path("in").glob("*/*")))
    for embedding, path in zip(embeddings, paths, strict=True):
        np.testing.assert_allclose(embedding, embed(encoder, path)[0], atol=1e-5)

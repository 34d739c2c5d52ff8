"""Directories of image files, from the command line to the trained run."""

import io
import os
import struct
import tracemalloc
import unicodedata
import zlib
from pathlib import Path

import numpy as np
import pillow_heif
import pytest
import torch
from PIL import Image, ImageOps

from cdssl_plugin.data.datamodule import DataModule
from cdssl_plugin.data.dataset import ImageLoader
from cdssl_plugin.data.decoding import ImageDecodeError, decode_image
from cdssl_plugin.data.image_folder import ImageFolder
from cdssl_plugin.errors import UserError
from cdssl_plugin.utils.workers import CAN_FORK
from tests.helpers import (
    TINY_CLI_ARGS,
    create_image,
    load_checkpoint,
    patch_step_inputs,
    read_metrics,
    read_results,
    resolve_test_run,
    run_cli,
    run_cli_expecting_error,
    run_embed,
    run_pretrain,
    write_image_folder,
)


def resolve_splits(directory, *arguments):
    return resolve_test_run(directory, *arguments).splits


def read_image(path):
    return decode_image(path, path)


@pytest.mark.parametrize(
    ("classes", "arguments"), [([""], []), (["x", "y/deep"], ["data.no_labels=true"])]
)
def test_all_unlabeled_images_are_trained_on(classes, arguments):
    run = run_pretrain(write_image_folder("in", classes, 32 // len(classes)), *arguments)
    assert [row["step"] for row in read_metrics(run)] == ["2", "4"]
    assert {"rankme", "acs", "cdf"} <= set(read_metrics(run)[0])
    assert not any(key.startswith("classifier") for key in load_checkpoint(run)["state_dict"])
    assert read_results(run)["trained"]["linear_top1"] is None
    assert read_results(run)["trained"]["rankme"] > 1


def test_fraction_depends_only_on_the_seed():
    directory = write_image_folder("in", [""], 20)
    first, repeated, other_seed = (
        resolve_splits(directory, "data.fraction=0.5", f"seed={seed}").train.image_hashes
        for seed in (1, 1, 2)
    )
    assert len(first) == 10
    assert torch.equal(first, repeated)
    assert not torch.equal(first, other_seed)


def test_hidden_files_and_link_cycles_do_not_change_labels():
    directory = write_image_folder("in", ["cat", "dog"], 3)
    write_image_folder("in", [".ipynb_checkpoints", "cat/.ipynb_checkpoints", "__MACOSX"], 1)
    (directory / "empty").mkdir()
    (directory / "dog/loop").symlink_to(directory.resolve())
    for name in (".DS_Store", "cat/._a.jpg", "dog/Thumbs.db", "notes.txt"):
        (directory / name).write_bytes(b"not an image")
    assert ImageFolder.scan("in/").get_class_names() == ["cat"] * 3 + ["dog"] * 3


@pytest.mark.parametrize("memory_gb", [4, 0])
def test_mixed_formats_names_and_sizes_are_read(memory_gb):
    Path("in").mkdir()
    names = ["a b.JPG", "été.jpeg", "c.webp", "d.tif", "e.bmp", "f.png"]
    for index, name in enumerate(names):
        create_image(0, index, (10 + 9 * index, 50 - 7 * index)).save(f"in/{name}")
    run = run_pretrain("in", f"data.memory_gb={memory_gb}")
    assert run_embed(run / "last.ckpt", "in")[1] == [f"in/{name}" for name in sorted(names)]


def test_every_image_mode_gives_the_same_embedding(trained):
    Path("in").mkdir()
    gray = create_image(size=(24, 16)).convert("L")
    rotated = Image.Exif()
    rotated[0x0112] = 6
    gray.save("in/gray.png")
    Image.fromarray(np.asarray(gray).astype(np.uint16) * 257).save("in/deep.png")
    Image.fromarray(np.asarray(gray).astype(np.uint16) * 257).save("in/deep.tif")
    Image.fromarray(np.asarray(gray) / np.float32(255)).save("in/float.tif")
    gray.convert("RGBA").save("in/rgba.png")
    gray.convert("P").save("in/palette.png")
    gray.convert("RGB").convert("CMYK").save("in/cmyk.tif")
    gray.transpose(Image.Transpose.ROTATE_90).save("in/rotated.png", exif=rotated)
    gray.convert("LA").save("in/gray-alpha.tif")
    gray.convert("RGBA").save("in/rgba.tif")
    gray.save("in/lzw.tif", compression="tiff_lzw")
    gray.convert("P").save("in/palette.tif")
    gray.transpose(Image.Transpose.ROTATE_90).save("in/rotated.tif", exif=rotated)
    gray.save("in/misnamed.jpg", "TIFF")
    embeddings, _ = run_embed(trained / "last.ckpt", "in")
    np.testing.assert_allclose(embeddings, embeddings[:1].repeat(14, axis=0), atol=1e-6)


def test_transparent_pixels_become_white():
    Image.new("RGBA", (4, 4), (9, 200, 30, 0)).save("clear.png")
    assert np.asarray(read_image("clear.png")).min() == 255


@pytest.fixture
def corrupt_directory():
    directory = write_image_folder("in", [""], 20)
    buffer = io.BytesIO()
    create_image(size=(200, 200)).save(buffer, "JPEG")
    (directory / "005-half.jpg").write_bytes(buffer.getvalue()[: buffer.tell() // 2])
    (directory / "010-empty.jpg").touch()
    (directory / "015-text.png").write_text("not an image")
    return directory


def lists_corrupt_files(text):
    return all(name in text for name in ("005-half.jpg", "010-empty.jpg", "015-text.png"))


@pytest.mark.parametrize("memory_gb", [4, 0])
def test_corrupt_files_are_listed_before_training(corrupt_directory, memory_gb, capsys):
    arguments = (f"data.train_path={corrupt_directory}", f"data.memory_gb={memory_gb}")
    assert lists_corrupt_files(run_cli_expecting_error("pretrain", *TINY_CLI_ARGS, *arguments))
    assert not list(Path().rglob("*.ckpt"))
    run_pretrain(corrupt_directory, *arguments, "data.skip_corrupt=true")
    assert lists_corrupt_files(capsys.readouterr().out)


def test_skip_corrupt_keeps_embeddings_aligned_with_paths(corrupt_directory, trained, capsys):
    checkpoint = trained / "last.ckpt"
    assert lists_corrupt_files(
        run_cli_expecting_error("embed", f"checkpoint={checkpoint}", "images=in", "output=e.npz")
    )
    assert [path.name for path in Path().iterdir()] == ["in"]
    embeddings, paths = run_embed(checkpoint, corrupt_directory, "skip_corrupt=true")
    assert lists_corrupt_files(capsys.readouterr().out)
    assert paths == [f"in/{index:03}.png" for index in range(20)]
    np.testing.assert_array_equal(
        embeddings, run_embed(checkpoint, write_image_folder("ok", [""], 20))[0]
    )


@pytest.mark.parametrize("size", [(13000, 13000), (60000, 60000), (5000, 2)])
def test_size_limits_are_checked_in_the_header(size):
    create_image().save("big.png")
    data = bytearray(Path("big.png").read_bytes())
    data[16:24] = struct.pack(">2I", *size)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    Path("big.png").write_bytes(data)
    with pytest.raises(ImageDecodeError, match=r"big\.png.*limit"):
        read_image("big.png")


@pytest.mark.parametrize("name", ["empty", "mistyped"])
def test_empty_or_missing_directory_is_rejected(name):
    Path("empty").mkdir()
    message = run_cli_expecting_error("pretrain", *TINY_CLI_ARGS, f"data.train_path={name}")
    assert str(Path(name).absolute()) in message
    assert ".jpg, .jpeg, .png" in message


def test_val_path_classes_are_matched_by_name():
    train = write_image_folder("train", ["a", "b", "é"], 2)
    for label, name in enumerate(["b", unicodedata.normalize("NFD", "é")]):
        Path("val", name).mkdir(parents=True)
        create_image(label, seed=100).save(f"val/{name}/0.png")
    assert sorted(resolve_splits(train, "data.val_path=val").test.labels.tolist()) == [1, 2]
    write_image_folder("val", ["d"], 1)
    with pytest.raises(UserError, match=r"lack:\s+d$"):
        resolve_splits(train, "data.val_path=val")


@pytest.mark.parametrize("count", [33, 5])
def test_small_dataset_trains_one_step_per_epoch(count):
    run = run_pretrain(write_image_folder("in", [""], count), "optimizer.batch_size=32")
    assert [row["step"] for row in read_metrics(run)] == ["1", "2"]
    assert run_embed(run / "last.ckpt", "in")[0].shape == (count, 256)


def test_pretrain_rejects_a_single_image():
    directory = write_image_folder("in", [""], 1)
    assert "at least 2 images" in run_cli_expecting_error(
        "pretrain", *TINY_CLI_ARGS, f"data.train_path={directory}"
    )


@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_matches_pillow(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    create_image(size=(24, 16)).save("rotated.jpg", exif=exif)
    np.testing.assert_array_equal(
        read_image("rotated.jpg"), ImageOps.exif_transpose(Image.open("rotated.jpg"))
    )


def test_orientation_is_applied_despite_a_malformed_exif_tag():
    entries = struct.pack("<HHI4s", 0x0112, 3, 1, b"\6") + struct.pack(
        "<HHI4s", 0x011A, 2, 3, b"72"
    )
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + entries + bytes(4)
    create_image(size=(24, 16)).save("rotated.jpg", exif=exif)
    assert read_image("rotated.jpg").shape == (24, 16, 3)


def test_png_with_a_large_icc_profile_is_read():
    create_image().save("profiled.png", icc_profile=bytes(2_000_000))
    np.testing.assert_array_equal(read_image("profiled.png"), create_image())


def test_heic_and_avif_are_read_and_other_files_are_counted(trained, capsys):
    Path("in").mkdir()
    original = create_image(size=(64, 48))
    pillow_heif.from_pillow(original).save("in/a.HEIC", quality=95)
    original.save("in/b.avif", quality=95)
    original.save("in/c.jfif", quality=95)
    for name in ("1.MOV", "2.mov", "3.dng"):
        Path("in", name).touch()
    paths = run_embed(trained / "last.ckpt", "in")[1]
    assert "2 .mov, 1 .dng" in capsys.readouterr().out
    assert len(paths) == 3
    assert all(np.abs(read_image(path) - np.asarray(original, int)).mean() < 4 for path in paths)


def test_embed_accepts_a_single_file(trained, image_directory):
    embeddings, paths = run_embed(trained / "last.ckpt", image_directory)
    np.testing.assert_allclose(
        run_embed(trained / "last.ckpt", paths[3])[0], embeddings[3:4], atol=1e-5
    )


def test_cache_stays_within_memory_gb(monkeypatch):
    directory = write_image_folder("in", "ab", 100, size=(200, 200))
    memory_gb = 0.01
    get_splits = DataModule.get_splits

    def trace_get_splits(*args, **kwargs):
        tracemalloc.start()
        splits = get_splits(*args, **kwargs)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        return splits

    peaks = []
    monkeypatch.setattr(DataModule, "get_splits", trace_get_splits)
    run_spec = resolve_test_run(directory, f"data.memory_gb={memory_gb}")
    assert run_spec.splits.train.is_streamed
    assert 0.8 < max(peaks) / (memory_gb * 2**30) < 1.25
    assert run_spec.splits.test.cache is run_spec.splits.train.cache


@pytest.mark.parametrize("worker_count", [0, 1])
def test_file_deleted_during_training_is_reported_or_skipped(worker_count, monkeypatch):
    directory = write_image_folder("in", [""], 32)
    arguments = ("data.memory_gb=0", f"data.num_workers={worker_count}", "max_epochs=8")
    with monkeypatch.context() as patch:
        patch_step_inputs(patch, 2, lambda x: Path("in/007.png").unlink(missing_ok=True) or x)
        message = run_cli_expecting_error(
            "pretrain", *TINY_CLI_ARGS, f"data.train_path={directory}", "output_dir=run", *arguments
        )
    assert "007.png" in message
    assert "Traceback" not in message
    patch_step_inputs(monkeypatch, 12, lambda x: Path("in/008.png").unlink(missing_ok=True) or x)
    assert (
        load_checkpoint(run_pretrain(directory, *arguments, "data.skip_corrupt=true"))[
            "global_step"
        ]
        == 16
    )


def test_compare_scans_the_directory_once(monkeypatch):
    directory = write_image_folder("in", [""], 16)
    scanned = []
    scandir = os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: scanned.append(str(path)) or scandir(path))
    run_cli(
        "compare",
        *TINY_CLI_ARGS,
        f"data.train_path={directory}",
        "methods=[cdssl,simclr]",
        "seeds=[0]",
    )
    assert scanned.count("in") == 1


def test_image_size_is_a_multiple_of_the_patch_size():
    directory = write_image_folder("in", [""], 4, size=(28, 28))
    vit_arguments = ("backbone.name=test_vit", "backbone.kwargs.patch_size=16")
    assert resolve_test_run(directory, *vit_arguments).initial_encoder.preprocessing.size == 32
    with pytest.raises(UserError, match="multiple of 16"):
        resolve_test_run(directory, *vit_arguments, "data.image_size=28")


def test_in_chans_sets_the_channel_count(image_directory):
    encoder = resolve_test_run(image_directory, "backbone.kwargs.in_chans=1").initial_encoder
    assert encoder.backbone[0].in_channels == encoder.preprocessing.channels == 1


@pytest.mark.skipif(not CAN_FORK, reason="the workers must inherit the patch")
def test_streamed_run_starts_its_workers_once(image_directory, monkeypatch):
    read = ImageLoader.load_train_image
    monkeypatch.setattr(
        ImageLoader,
        "load_train_image",
        lambda *args: Path(f"{os.getpid()}.pid").touch() or read(*args),
    )
    run_pretrain(
        image_directory,
        "data.memory_gb=0",
        "data.num_workers=1",
        "max_epochs=4",
        "probe.enabled=false",
    )
    assert len(list(Path().glob("*.pid"))) == 2  # The worker, and the main process for views.png.

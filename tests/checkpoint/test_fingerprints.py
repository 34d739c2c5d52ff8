"""The thumbnails that are stored beside a checkpoint."""

import shutil

from cdssl_plugin.checkpoint.fingerprints import FINGERPRINTS_FILENAME, read_fingerprints
from cdssl_plugin.checkpoint.io import Checkpoint
from tests.helpers import run_pretrain, write_image_folder


def test_run_stores_a_fingerprint_of_each_trained_image(trained):
    checkpoint = Checkpoint.open(trained / "last.ckpt")
    fingerprints = read_fingerprints(checkpoint)
    assert fingerprints.trained.shape == (len(checkpoint.trained_image_hashes), 16, 16)
    assert len(fingerprints.inherited) == 0


def test_checkpoint_holds_no_fingerprint(trained):
    fingerprints = read_fingerprints(Checkpoint.open(trained / "last.ckpt"))
    assert fingerprints.trained[0].numpy().tobytes() not in (trained / "last.ckpt").read_bytes()


def test_copied_checkpoint_ignores_the_fingerprints_of_another_run(trained):
    other_run = run_pretrain(write_image_folder("other", "ab", 20))
    assert (other_run / FINGERPRINTS_FILENAME).is_file()
    copy_path = shutil.copy(trained / "last.ckpt", other_run / "copy.ckpt")
    assert len(read_fingerprints(Checkpoint.open(copy_path)).trained) == 0

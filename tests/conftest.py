import sys

import pytest

from tests.helpers import run_pretrain, write_image_folder


@pytest.fixture(autouse=True)
def _use_temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _hide_umap(request, monkeypatch):
    """Hide umap-learn, which compiles for a minute, unless the test's name contains "umap"."""
    if "umap" not in request.node.name:
        monkeypatch.setitem(sys.modules, "umap", None)


@pytest.fixture(scope="session")
def image_directory(tmp_path_factory):
    """Return a directory with three classes of 16 images."""
    return write_image_folder(tmp_path_factory.mktemp("images"), ["a", "b", "c"], 16)


@pytest.fixture(scope="session")
def trained(tmp_path_factory, image_directory):
    """Return the directory of a finished run on `image_directory`."""
    return run_pretrain(image_directory, out=tmp_path_factory.mktemp("trained"))

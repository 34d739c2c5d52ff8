"""A new config key or a changed default must not orphan a default directory.

If a test fails after such a change, add the key to `ADDED_KEYS` or `_RUNTIME_KEYS` in
config/identity.py, or its previous default to `PREVIOUS_DEFAULTS`. Do not edit the hashes of a
released format.
"""

import pytest

from cdssl_plugin.checkpoint.migration import iterate_previous_configs, migrate_config
from cdssl_plugin.config import identity
from cdssl_plugin.config.identity import get_solo_settings, get_training_settings, hash_settings
from tests.helpers import load_config

# Computed by release 0.3.0 for each config file and recipe.
FORMAT2_HASHES = {
    ("cdssl", "digits"): "4bab040ee6",
    ("cdssl", "fast"): "a8fcce88b7",
    ("cdssl", "custom"): "d9d0347872",
    ("cdssl", "mnist"): "b196eab9c0",
    ("cdssl", "mnist_fast"): "ff09da93d6",
    ("cdssl", "cifar10"): "dae34387af",
    ("cdssl", "cifar100"): "3d076fe74a",
    ("cdssl", "stl10"): "6761db2fe4",
    ("cdssl", "imagenet100"): "35c79df776",
    ("vicreg", "custom"): "9c6303f2a5",
    ("barlow", "custom"): "56331fe344",
    ("simclr", "custom"): "1b9653cb46",
    ("byol", "custom"): "b26d293fe2",
    ("lejepa", "custom"): "e88dbb2fbf",
}


@pytest.mark.parametrize(("config_name", "recipe"), FORMAT2_HASHES)
def test_settings_hash_of_format2_is_reproduced(config_name, recipe):
    config = load_config(config_name, [f"recipe={recipe}"])
    expected = FORMAT2_HASHES[config_name, recipe]
    *_, format2_config = iterate_previous_configs(config, given_keys=())
    assert hash_settings(get_training_settings(format2_config)) == expected
    assert hash_settings(get_solo_settings(config)) == expected


def test_given_key_is_exempt_from_previous_defaults():
    config = load_config("cdssl", ["data.holdout_by=group"])
    assert list(iterate_previous_configs(config, ["data.holdout_by"])) == [config]


def test_added_key_is_neutral_in_the_hash_and_in_migration(monkeypatch):
    # An existing key whose default is true stands in for a new one.
    monkeypatch.setitem(identity.ADDED_KEYS, "sync_batchnorm", False)
    config = load_config("cdssl")
    stored_config = migrate_config(config.model_dump(exclude={"sync_batchnorm"}), 2)
    assert stored_config.sync_batchnorm is False
    assert "sync_batchnorm" not in get_training_settings(stored_config)
    assert get_training_settings(config)["sync_batchnorm"] is True

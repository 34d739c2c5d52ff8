"""A Hydra plugin for solo-learn's scripts. Every Hydra app imports it, so it imports lazily."""

import sys

from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.config_store import ConfigStore
from hydra.plugins.search_path_plugin import SearchPathPlugin


class CDSSLSearchPath(SearchPathPlugin):
    """Registers CDSSL in solo-learn, and appends our config directories to the search path."""

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        if "solo.methods" not in sys.modules:
            return
        from cdssl_plugin import register
        from cdssl_plugin.config.loading import (
            LINEAR_CONFIG_ALIASES,
            LINEAR_CONFIG_DIRECTORY,
            PRETRAIN_CONFIG_DIRECTORY,
            SCRIPTS_DIRECTORY,
        )

        bundled_paths = (str(PRETRAIN_CONFIG_DIRECTORY), str(LINEAR_CONFIG_DIRECTORY))
        if any(entry.path in bundled_paths for entry in search_path.get_path()):
            return  # This is a `cdssl` command in a process that has also imported solo-learn.
        register()
        # Each of solo-learn's scripts imports the `parse_cfg` for its kind of config.
        parse_config = getattr(sys.modules["__main__"], "parse_cfg", None)
        is_linear_probe = getattr(parse_config, "__module__", "") == "solo.args.linear"
        config_directory = LINEAR_CONFIG_DIRECTORY if is_linear_probe else PRETRAIN_CONFIG_DIRECTORY
        search_path.append("cdssl_plugin", f"file://{SCRIPTS_DIRECTORY / 'solo'}")
        search_path.append("cdssl_plugin", f"file://{config_directory}")
        if is_linear_probe:
            for alias in LINEAR_CONFIG_ALIASES:
                ConfigStore.instance().store(alias, {"defaults": ["cdssl"]})

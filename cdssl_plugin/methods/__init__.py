"""One class for each method, and the registry that both backends read."""

import importlib
import os
import sys

from cdssl_plugin.config.schema import Config
from cdssl_plugin.config.validation import validate_model
from cdssl_plugin.errors import UserError, format_unknown_name
from cdssl_plugin.methods.barlow_twins import BarlowTwins
from cdssl_plugin.methods.base import METHOD_SUBCLASSES, Method
from cdssl_plugin.methods.byol import BYOL
from cdssl_plugin.methods.cdssl import CDSSL
from cdssl_plugin.methods.distillation import Distillation
from cdssl_plugin.methods.lejepa import LeJEPA
from cdssl_plugin.methods.simclr import SimCLR
from cdssl_plugin.methods.vicreg import VICReg

METHODS: dict[str, type[Method]] = {
    "cdssl": CDSSL,
    "vicreg": VICReg,
    "barlow_twins": BarlowTwins,
    "simclr": SimCLR,
    "byol": BYOL,
    "lejepa": LeJEPA,
    "distillation": Distillation,
}


def get_method_class(name: str) -> type[Method]:
    """Return a built-in method, or import `module.Class` from the working directory or the path."""
    if name in METHODS or name in METHOD_SUBCLASSES:
        return METHODS.get(name) or METHOD_SUBCLASSES[name]
    module_name, _, class_name = name.rpartition(".")
    if not module_name:
        raise UserError(
            f"{format_unknown_name('method', name, METHODS)} Name your own as module.Class"
        )
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # It stays, so that spawned processes can import the class.
    try:
        method_class = getattr(importlib.import_module(module_name), class_name, None)
    except ImportError as error:
        raise UserError(f"cannot import the method {name}: {error}") from None
    if not (isinstance(method_class, type) and issubclass(method_class, Method)):
        raise UserError(f"{name} is not a subclass of cdssl_plugin.Method")
    return method_class


def build_method(config: Config) -> Method:
    """Build `config.method` from the validated `config.method_kwargs`."""
    method_class = get_method_class(config.method)
    options = validate_model(method_class.Options, config.method_kwargs, "method_kwargs.")
    return method_class(options)


def resolve_method_options(config: Config) -> Config:
    """Return `config` with `method_kwargs` validated, and completed with the method's defaults."""
    return config.model_copy(update={"method_kwargs": build_method(config).options.model_dump()})

"""Correlation-Dependence Self-Supervised Learning (arXiv:2501.18875) for lightly and solo-learn."""

from typing import TYPE_CHECKING, Any

from cdssl_plugin.utils.process_state import ignore_missing_matplotlib_backend

if TYPE_CHECKING:
    from cdssl_plugin.api import compare, evaluate, export, load, pretrain, tune
    from cdssl_plugin.commands.pretrain import Run
    from cdssl_plugin.errors import UserError
    from cdssl_plugin.loss.module import CDSSLLoss
    from cdssl_plugin.methods.base import Method, Range, Views
    from cdssl_plugin.models.encoder import Encoder

__all__ = [
    "CDSSLLoss",
    "Encoder",
    "Method",
    "Range",
    "Run",
    "UserError",
    "Views",
    "compare",
    "evaluate",
    "export",
    "load",
    "pretrain",
    "register",
    "tune",
]


def register() -> None:
    """Add the method `cdssl`, Muon, our backbones and timm's to solo-learn. Idempotent."""
    from cdssl_plugin.solo import method

    method.register()


def __getattr__(name: str) -> Any:
    """Import a public name on first use, so that `cdssl --help` does not wait for torch."""
    match name:
        case "UserError":
            from cdssl_plugin.errors import UserError

            return UserError
        case "CDSSLLoss":
            from cdssl_plugin.loss.module import CDSSLLoss

            return CDSSLLoss
        case "Encoder":
            from cdssl_plugin.models.encoder import Encoder

            return Encoder
        case "Run":
            from cdssl_plugin.commands.pretrain import Run

            return Run
        case "Method" | "Range" | "Views":
            with ignore_missing_matplotlib_backend():  # lightly imports matplotlib.
                from cdssl_plugin.methods import base

            return getattr(base, name)
        case "compare" | "evaluate" | "export" | "load" | "pretrain" | "tune":
            from cdssl_plugin import api

            return getattr(api, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__

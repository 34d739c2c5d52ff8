"""Tests of the import structure that docs/architecture.md describes."""

import ast
import graphlib
from collections import defaultdict
from functools import cache

import pytest

import cdssl_plugin
from tests.helpers import ROOT, run_python

PACKAGE = "cdssl_plugin"
TRAINER_PACKAGES = {
    "training",
    "distillation",
    "evaluation",
    "adaptation",
    "report",
    "commands",
    "api",
    "cli",
}


def get_module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


def get_package_name(module):
    """Return the subpackage or top-level module that `module` belongs to."""
    return module.split(".")[1]


def iterate_imported_names(path):
    """Yield every dotted name that `path` imports, including inside functions."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@cache
def read_imports():
    """Return the names that each shipped module imports."""
    paths = [*(ROOT / PACKAGE).rglob("*.py"), *(ROOT / "hydra_plugins").glob("*.py")]
    return {get_module_name(path): set(iterate_imported_names(path)) for path in paths}


def find_imported_modules(module):
    """Return our modules that `module` imports, with their parents but without the lazy root."""
    candidates = set()
    for name in read_imports()[module]:
        parts = name.split(".")
        candidates.update(".".join(parts[:length]) for length in range(2, len(parts) + 1))
    return candidates & read_imports().keys()


def find_reachable_modules(module):
    reachable = set()
    pending = {module}
    while pending:
        reachable |= pending
        pending = set().union(*map(find_imported_modules, pending)) - reachable
    return reachable


def list_loaded_modules(code):
    return run_python("-c", f"import sys; {code}; print(*sys.modules)").split()


@pytest.mark.parametrize("module", ["cdssl_plugin.solo.method", "hydra_plugins.cdssl_solo_learn"])
def test_registering_in_solo_learn_does_not_import_the_trainer(module):
    reachable = find_reachable_modules(module)
    assert "cdssl_plugin.config.loading" in reachable
    assert [name for name in reachable if get_package_name(name) in TRAINER_PACKAGES] == []


def test_packages_have_no_import_cycles():
    dependencies = defaultdict(set)
    for module in read_imports().keys() - {PACKAGE}:
        package = get_package_name(module)
        dependencies[package] |= set(map(get_package_name, find_imported_modules(module)))
        dependencies[package].discard(package)
    order = list(graphlib.TopologicalSorter(dependencies).static_order())  # Raises CycleError.
    assert order.index("loss") < order.index("training") < order.index("cli")


def test_shipped_modules_do_not_import_unittest():
    offending_modules = [
        module
        for module, names in read_imports().items()
        if any(name.partition(".")[0] == "unittest" for name in names)
    ]
    assert offending_modules == []


def test_loss_imports_only_torch():
    loaded = list_loaded_modules("from cdssl_plugin import CDSSLLoss")
    assert "torch" in loaded
    assert not {"lightly", "timm", "hydra", "pydantic", "torchvision"} & set(loaded)
    packages = {get_package_name(name) for name in loaded if name.startswith(f"{PACKAGE}.")}
    assert packages == {"loss", "errors", "utils"}


def test_importing_the_package_imports_no_dependency():
    loaded = list_loaded_modules("import cdssl_plugin")
    assert not {"torch", "numpy", "hydra", "pydantic"} & set(loaded)


def test_training_does_not_import_tuning_or_report_dependencies():
    loaded = list_loaded_modules("import cdssl_plugin.commands.pretrain")
    unexpected = {"optuna", "umap", "cdssl_plugin.report.page", "tifffile", "pillow_heif"}
    assert not unexpected & set(loaded)


@pytest.mark.parametrize("name", cdssl_plugin.__all__)
def test_public_name_resolves(name):
    assert getattr(cdssl_plugin, name).__name__ == name

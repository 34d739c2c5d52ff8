"""The output directory of a run, a comparison or a search."""

import glob
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

from cdssl_plugin.checkpoint.fingerprints import FINGERPRINTS_FILENAME
from cdssl_plugin.checkpoint.io import CHECKPOINT_FILENAME, Checkpoint
from cdssl_plugin.config.identity import flatten_config, get_training_settings, hash_settings
from cdssl_plugin.config.schema import Config
from cdssl_plugin.errors import UserError
from cdssl_plugin.utils.io import (
    TEMPORARY_FILE_PATTERN,
    is_cdssl_json,
    lock_directory,
    raise_if_exists,
    read_json,
    sanitize_name,
    write_json,
)


@dataclass(frozen=True)
class OutputDirectory:
    """A directory that a command owns: its default name, its lock and its files."""

    path: Path

    name_template: ClassVar[str]
    """The default name before its hash, with the fields `name` and `recipe`."""
    output_filenames: ClassVar[tuple[str, ...]]
    """The files that the command overwrites."""

    @classmethod
    def _format_name(cls, config: Config, digest: str) -> str:
        prefix = cls.name_template.format(name=config.name, recipe=config.recipe.name)
        return sanitize_name(f"{prefix}-{digest}")

    @classmethod
    def from_identity(cls, config: Config, identity: object) -> Self:
        """Return the default directory in `config.checkpoint.dir` for a JSON-like `identity`."""
        return cls(Path(config.checkpoint.dir, cls._format_name(config, hash_settings(identity))))

    @classmethod
    def find_candidates(cls, config: Config) -> list[Self]:
        """List the existing default directories that could belong to `config`."""
        name = cls.from_identity(config, None).path.name
        pattern = glob.escape(name.rpartition("-")[0]) + "-*"
        directories = map(cls, sorted(Path(config.checkpoint.dir).glob(pattern)))
        return [directory for directory in directories if directory.is_initialized()]

    @property
    def results_path(self) -> Path:
        return self.path / "results.json"

    def is_initialized(self) -> bool:
        """Return whether the command has written to this directory before."""
        raise NotImplementedError

    def read_results(self) -> dict[str, Any]:
        """Return the content of results.json; empty if there is no such file."""
        return read_json(self.results_path) if self.results_path.exists() else {}

    def write_results(self, results: Mapping[str, Any]) -> None:
        """Replace results.json."""
        write_json(self.results_path, results)

    def _raise_if_foreign_files(self) -> None:
        if not self.is_initialized():
            paths = [self.path / filename for filename in self.output_filenames]
            raise_if_exists(paths, "choose another output_dir")

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Create the directory and exclude other commands from it.

        Raises:
            UserError: If it is in use, or if a file that the user put there would be overwritten.
        """
        self._raise_if_foreign_files()
        with lock_directory(self.path):
            self._raise_if_foreign_files()
            for path in self.path.glob(TEMPORARY_FILE_PATTERN):  # Left by a killed process.
                path.unlink(missing_ok=True)
            yield


class RunDirectory(OutputDirectory):
    """The directory of one pretraining run."""

    name_template = "{name}-{recipe}"
    output_filenames = (
        "args.json",
        "metrics.csv",
        "results.json",
        "report.html",
        "views.png",
        FINGERPRINTS_FILENAME,
    )

    @classmethod
    def find_candidates(cls, config: Config) -> list[Self]:
        """List the default directories whose args.json agrees with the settings of `config`."""
        return [
            directory
            for directory in super().find_candidates(config)
            if directory._has_settings(config)
        ]

    @property
    def checkpoint_path(self) -> Path:
        return self.path / CHECKPOINT_FILENAME

    @property
    def arguments_path(self) -> Path:
        return self.path / "args.json"

    @property
    def fingerprints_path(self) -> Path:
        return self.path / FINGERPRINTS_FILENAME

    @property
    def views_path(self) -> Path:
        return self.path / "views.png"

    def has_arguments(self) -> bool:
        """Return whether args.json exists and was written by `cdssl pretrain`."""
        return is_cdssl_json(self.arguments_path, "encoder")

    def is_initialized(self) -> bool:
        return self.checkpoint_path.exists() or self.has_arguments()

    def _has_settings(self, config: Config) -> bool:
        try:
            stored = flatten_config(read_json(self.arguments_path))
        except (UserError, OSError):
            return False
        # args.json names the backbone as solo-learn does.
        return all(
            key.startswith("backbone.") or stored.get(key) == value
            for key, value in get_training_settings(config).items()
        )

    def get_checkpoint_signature(self) -> tuple[int, int, int] | None:
        """Return a value that changes whenever the checkpoint is replaced; None without one."""
        if not self.checkpoint_path.exists():
            return None
        status = self.checkpoint_path.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns

    def read_checkpoint(self, *, auto_resume: bool = True) -> Checkpoint | None:
        """Read the checkpoint if there is one. Without `auto_resume`, its presence is an error."""
        if not self.checkpoint_path.exists():
            return None
        if not auto_resume:
            raise UserError(
                f"{self.checkpoint_path} exists and auto_resume is off; choose another output_dir"
            )
        return Checkpoint.open(self.checkpoint_path)


class ComparisonDirectory(OutputDirectory):
    """The directory of a comparison, with one run for each variant and seed."""

    name_template = "compare-{recipe}"
    output_filenames = ("results.json", "results.csv", "results.tex", "report.html")

    def is_initialized(self) -> bool:
        return is_cdssl_json(self.results_path, "curves")

    def read_stored_results(self) -> dict[str, Any]:
        """Return the results of an earlier comparison; empty if there was none."""
        return self.read_results() if self.is_initialized() else {}

    def get_run_path(self, variant_name: str, seed: int) -> Path:
        """Return the `output_dir` of one run."""
        return self.path / sanitize_name(variant_name) / f"seed{seed}"


class SearchDirectory(OutputDirectory):
    """The directory of a hyperparameter search."""

    name_template = "tune-{name}-{recipe}"
    output_filenames = ("tuned.yaml", "trials.csv", "radar.png", "trials")

    @property
    def database_path(self) -> Path:
        return self.path / "study.db"

    @property
    def tuned_config_path(self) -> Path:
        return self.path / "tuned.yaml"

    @property
    def trials_table_path(self) -> Path:
        return self.path / "trials.csv"

    @property
    def radar_path(self) -> Path:
        return self.path / "radar.png"

    @property
    def trial_runs_path(self) -> Path:
        """The parent directory of the current trial's run."""
        return self.path / "trials"

    def is_initialized(self) -> bool:
        return self.database_path.exists()

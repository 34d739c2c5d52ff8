"""The table of subcommands, and their help text."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from cdssl_plugin.cli import commands
from cdssl_plugin.cli.overview import SUMMARIES, format_columns
from cdssl_plugin.cli.solo import run_solo
from cdssl_plugin.config.loading import list_recipes
from cdssl_plugin.config.options import (
    CompareOptions,
    EmbedOptions,
    EvaluateOptions,
    ExportOptions,
    TuneOptions,
)
from cdssl_plugin.config.types import BaseConfig


def _describe_options(options_class: type[BaseConfig]) -> dict[str, str]:
    """Return the description and the default of each field of `options_class`."""
    descriptions = {}
    for name, field in options_class.model_fields.items():
        descriptions[name] = field.description or ""
        if not field.is_required() and field.default is not None:
            default = json.dumps(field.default, separators=(",", ":")).replace('"', "")
            descriptions[name] += f" (default: {default})"
    return descriptions


@dataclass(frozen=True)
class Command:
    """A subcommand of `cdssl`.

    Attributes:
        run: Takes the arguments after the command's name.
        usage: The arguments in the usage line.
        options: The description of each option.
        is_resumable: Whether repeating the command resumes an interrupted run.
    """

    run: Callable[[Sequence[str]], None]
    usage: str
    options: Mapping[str, str]
    is_resumable: bool = False

    def format_help(self, name: str) -> str:
        """Return the text of `cdssl NAME --help`."""
        paragraphs = [SUMMARIES[name], f"usage: cdssl {name} {self.usage}"]
        if self.options:
            paragraphs.append(format_columns(self.options))
        if self.is_resumable:
            paragraphs.append("The same command resumes an interrupted run.")
        return "\n\n".join(paragraphs)


COMMANDS = {
    "pretrain": Command(
        commands.run_pretrain,
        "[data.train_path=DIR] [recipe=NAME] [key=value ...] [output_dir=DIR]",
        {
            "recipe": f"one of {', '.join(list_recipes())}. With data.train_path the default is "
            "distill for photos, fast for other images, and custom if there is a model but no "
            "teacher",
            "model": "an architecture such as resnet18, or weights such as resnet18.a1_in1k",
            "teacher": "weights to distill, such as vit_small_patch14_dinov2.lvd142m",
            "method": "cdssl, vicreg, barlow_twins, simclr, byol, lejepa, or your module.Class",
            "data.labels_path": "a CSV file with a column of file names and a column of labels",
            "max_minutes": "fit the schedule into this training time; or set max_epochs",
            "continue_from": "train a finished run's checkpoint longer, in a new output_dir",
            "--config-name": "a method's file such as simclr.yaml, or your own file of these keys",
            "--multirun": "sweep over comma-separated values, as in optimizer.lr=0.01,0.02",
            "--cfg job": "print every key and its value",
        },
        is_resumable=True,
    ),
    "linear": Command(
        commands.run_linear,
        "[--config-name cdssl.yaml] pretrained_feature_extractor=FILE [recipe=NAME] ...",
        {
            "--config-name": "cdssl.yaml probes the pretraining dataset. The transfers of Table 5 "
            "are mnist_to_digits.yaml, cifar10_to_stl10.yaml, cifar10_to_cifar100.yaml and "
            "cifar100_to_cifar10.yaml",
            "output_dir": "write results.json to this directory",
        },
    ),
    "eval": Command(
        commands.run_eval,
        "checkpoint=FILE|model=NAME [data.train_path=DIR] [key=value ...]",
        {
            "recipe": "the dataset to evaluate on; by default the pretraining data",
            **_describe_options(EvaluateOptions),
        },
    ),
    "compare": Command(
        commands.run_compare,
        "[data.train_path=DIR] [recipe=NAME] [methods=[A,B]] [key=value ...]",
        _describe_options(CompareOptions),
        is_resumable=True,
    ),
    "tune": Command(
        commands.run_tune,
        "[data.train_path=DIR] [recipe=NAME] [method=cdssl] [key=value ...]",
        _describe_options(TuneOptions),
        is_resumable=True,
    ),
    "embed": Command(
        commands.run_embed,
        "checkpoint=FILE|model=NAME images=PATH output=FILE.npz [key=value ...]",
        _describe_options(EmbedOptions),
    ),
    "export": Command(
        commands.run_export,
        "checkpoint=FILE output=DIR|FILE.onnx [overwrite=true]",
        _describe_options(ExportOptions),
    ),
    "solo": Command(
        run_solo,
        "SCRIPT [its arguments ...]",
        {},
    ),
}

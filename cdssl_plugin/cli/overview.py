"""The text of `cdssl --help`. It is separate from the commands, so it needs no slow import."""

import textwrap
from collections.abc import Mapping

SUMMARIES = {
    "pretrain": "Train an encoder, and evaluate it against its initial weights.",
    "linear": "Evaluate a checkpoint with a linear probe and kNN.",
    "eval": "Compute all metrics of a checkpoint or a pretrained model.",
    "compare": "Train several methods with the same settings, and write a report.",
    "tune": "Search a method's loss weights and learning rate on validation images.",
    "embed": "Compute the embeddings of images.",
    "export": "Write an encoder as safetensors or ONNX, and print the code that loads it.",
    "solo": "Run one of solo-learn's scripts with CDSSL registered.",
}
_HELP_WIDTH = 96


def format_columns(descriptions: Mapping[str, str]) -> str:
    """Format names and their wrapped descriptions as two indented columns."""
    name_width = max(map(len, descriptions)) + 2
    return "\n".join(
        textwrap.fill(
            description,
            _HELP_WIDTH,
            initial_indent=f"  {name:<{name_width}}",
            subsequent_indent=" " * (name_width + 2),
        )
        for name, description in descriptions.items()
    )


def format_overview() -> str:
    """Return the usage line and the list of commands."""
    return f"usage: cdssl COMMAND [--help] [key=value ...]\n\n{format_columns(SUMMARIES)}"

"""`cdssl solo`: runs a solo-learn script that does not reach the Hydra plugin by itself.

That applies to its argparse scripts, and from Python 3.14 on to all of its scripts.
"""

import importlib.util
import multiprocessing
import runpy
import sys
from collections.abc import Sequence
from pathlib import Path

from cdssl_plugin import register
from cdssl_plugin.cli.hydra_app import disable_argparse_help_check
from cdssl_plugin.errors import UserError
from cdssl_plugin.utils.process_state import replace_argv


def run_script(script: Path, arguments: Sequence[str]) -> None:
    """Run `script` in this process, as `python SCRIPT ARGUMENTS` would on Python 3.13."""
    from cdssl_plugin.utils.workers import CAN_FORK

    if CAN_FORK:  # solo-learn's datasets cannot be pickled.
        multiprocessing.set_start_method("fork", force=True)
    with disable_argparse_help_check(), replace_argv([str(script), *arguments]):
        runpy.run_path(str(script), run_name="__main__")


def run_solo(arguments: Sequence[str]) -> None:
    """Register CDSSL, and run the script in `arguments[0]` with the remaining arguments."""
    if not arguments or not Path(arguments[0]).is_file():
        raise UserError(
            "expected the path of a solo-learn script, as in `cdssl solo main_knn.py --help`, "
            f"got {arguments[0] if arguments else 'no argument'}"
        )
    script = Path(arguments[0])
    sys.path.insert(0, str(script.resolve().parent))  # As `python SCRIPT` does.
    if importlib.util.find_spec("solo") is None:
        raise UserError(f"solo-learn is neither installed nor in the directory of {script}")
    register()
    try:
        run_script(script, arguments[1:])
    except (AssertionError, RuntimeError, ValueError) as error:
        from cdssl_plugin.solo.validation import KNN_ERROR_MESSAGE

        if "compute_on_step" in str(error):
            raise UserError(KNN_ERROR_MESSAGE) from None
        if "NVIDIA driver" in str(error) or "not compiled with CUDA" in str(error):
            raise UserError(
                f"solo-learn's {script} needs CUDA; `cdssl eval checkpoint=FILE "
                "output_dir=DIR` computes kNN and UMAP on a CPU"
            ) from None
        raise

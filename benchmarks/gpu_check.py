"""python -m benchmarks.gpu_check: run the tests and benchmarks that need a GPU, offline."""

import argparse
import subprocess
import sys
import time
from pathlib import Path

import torch

from benchmarks.common import ROOT


def main() -> None:
    parser = argparse.ArgumentParser("make gpu-check", description=__doc__)
    parser.add_argument(
        "--images",
        type=Path,
        default="datasets/cifar10-jpeg",
        help="contains train/ with 32 px images; they are generated if it does not exist",
    )
    parser.add_argument("--output", type=Path, default="gpu-check.md")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("error: torch finds no CUDA device")
    # The speed of a graph means nothing unless its run equals the eager one, so tests come first.
    commands = {
        "Tests": ["pytest", "-q", "-k", "cuda", "tests/training/test_cuda_graph.py", "tests/loss"],
        "Speed": ["benchmarks", "gpu", f"--images={arguments.images.resolve()}"],
    }
    report = f"# {torch.cuda.get_device_name()}, torch {torch.__version__}\n"
    for title, command in commands.items():
        start_time = time.perf_counter()
        process = subprocess.run(
            [sys.executable, "-m", *command], cwd=ROOT, capture_output=True, text=True
        )
        output = process.stdout + (process.stderr if process.returncode else "")
        section = f"\n## {title} ({time.perf_counter() - start_time:.0f} s)\n\n```\n{output}```\n"
        print(section, flush=True)
        report += section
        arguments.output.write_text(report, encoding="utf-8")
        if process.returncode:
            sys.exit(process.returncode)


if __name__ == "__main__":
    main()

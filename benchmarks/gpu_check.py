"""`dflash-plugin gpu-check`, and then the parts that need a checkout: `make gpu-check`."""

import argparse
import os
import sys

from benchmarks.text import FAMILIES
from dflash_plugin.cli import gpu_check, run_command
from dflash_plugin.cli.gpu_check.parts import Part

_TESTS = [f"tests/kernels/test_{name}.py" for name in ("references", "tree_attention", "recurrent")]
PARTS = [
    Part("tests", "Kernel tests", ["pytest", "-q", "--tb=short", "-n", "logical", *_TESTS]),
    *(
        Part(f"text-{family}", "Text and drafts", ["benchmarks.text", "--families", family])
        for family in FAMILIES
    ),
]

if __name__ == "__main__":
    os.environ["KERNEL_EXAMPLES"] = "12"
    parser = argparse.ArgumentParser(description=__doc__)
    gpu_check.add_arguments(parser)
    arguments = parser.parse_args()
    sys.exit(run_command(lambda: gpu_check.run(arguments, PARTS)))

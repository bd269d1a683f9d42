"""`doctor`'s findings, in the test's process."""

import json
import shlex
from contextlib import redirect_stdout
from io import StringIO

from dflash_plugin.cli import main
from harness.caches import inspect_models_in_process


def examine(*arguments):
    """By check: the level, and the message with its fix."""
    inspect_models_in_process()
    with redirect_stdout(StringIO()) as output:
        status = main(["doctor", "--json", *map(str, arguments)])
    report = json.loads(output.getvalue())
    assert status == (not report["ok"])
    return {f["check"]: f"{f['level']}: {f['message']} {f['fix']}" for f in report["findings"]}


def command_in(finding):
    """The words that follow `vllm serve`."""
    words = shlex.split(finding.partition("To serve: ")[2])
    return words[words.index("serve") + 1 :]

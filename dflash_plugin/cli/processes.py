"""Child processes that never outlive the command."""

import contextlib
import ctypes
import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from typing import IO, Any

_PR_SET_PDEATHSIG = 1


def start_session(
    command: Sequence[str], environment: Mapping[str, str], stdout: IO[Any], stderr: IO[Any] | int
) -> subprocess.Popen[bytes]:
    """The child leads a session of its own, and gets SIGTERM if this process is killed."""
    prctl = ctypes.CDLL(None).prctl
    return subprocess.Popen(
        command,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=stdout,
        stderr=stderr,
        start_new_session=True,
        preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGTERM),
    )


def kill_session(leader: subprocess.Popen[bytes]) -> None:
    """With all that it started, even if it has ended itself."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(leader.pid, signal.SIGKILL)
    leader.wait()

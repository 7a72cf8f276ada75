"""Finds the Hugging Face cache that the user has when typing at the node."""

from __future__ import annotations

import os
import pwd
import shlex
import signal
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

PATIENCE_SECONDS = 10


def main() -> str | None:
    """None if no variable moves it. A stock `.bashrc` returns early unless its shell is interactive."""
    shell = os.environ.get("SHELL") or pwd.getpwuid(os.getuid()).pw_shell
    quiet = subprocess.DEVNULL
    # A file, since start-up files print things, and start programs that would hold a pipe open.
    with tempfile.NamedTemporaryFile() as file, suppress(OSError):
        # csh takes -l only alone.
        words = [shell, "-i", *([] if shell.endswith("csh") else ["-l"]), "-c", f"env -0 >> {shlex.quote(file.name)}"]
        with subprocess.Popen(words, stdin=quiet, stdout=quiet, stderr=quiet, start_new_session=True) as process:
            try:
                process.wait(PATIENCE_SECONDS)
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
        found = dict(entry.partition("=")[::2] for entry in file.read().decode(errors="replace").split("\0"))
        places = (("HF_HUB_CACHE", ""), ("HUGGINGFACE_HUB_CACHE", ""), ("HF_HOME", "hub"))
        for name, below in (*places, ("XDG_CACHE_HOME", "huggingface/hub")):
            if found.get(name):
                return str(Path.home() / Path(found[name], below).expanduser())
    return None

"""Where state is kept, and how a file is written. The head's greeting waits for this module, so it stays light."""

import os
import threading
from pathlib import Path


def state_dir() -> Path:
    # Not XDG_STATE_HOME: a login shell, an SSH command and a systemd unit must all arrive at the same folder.
    return Path(os.environ.get("ORCHESTRATE_STATE") or Path.home() / ".local/state/orchestrate").absolute()


def write_atomically(path: Path, content: bytes, *, private: bool = True) -> None:
    """The file has its old content or the new, even after a power cut. Its folder is made if need be."""
    path.parent.mkdir(mode=0o700 if private else 0o777, parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{os.getpid()}-{threading.get_ident()}")
    try:
        descriptor = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600 if private else 0o666)
        with os.fdopen(descriptor, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(descriptor)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)

"""Errors that end a command with a message and an exit code, never a traceback."""

from enum import IntEnum


class Exit(IntEnum):
    DONE = 0
    FAILED = 1
    REFUSED = 2
    INCONCLUSIVE = 3
    INTERRUPTED = 130


class OrchestrateError(Exception):
    """Something failed. `fix` is what the user can do about it; `code` names it for programs."""

    exit_code = Exit.FAILED

    def __init__(self, message: str, fix: str = "", *, code: str = "error", node: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.fix = fix
        self.code = code
        self.node = node


class Refusal(OrchestrateError):
    """Nothing was changed: bad usage, a bad file, or a check that says no."""

    exit_code = Exit.REFUSED

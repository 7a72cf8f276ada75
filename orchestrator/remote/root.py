"""Changes that need root on a node, made through sudo with or without a password."""

import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager

from orchestrator.errors import OrchestrateError, Refusal
from orchestrator.nodes.shell import Channel, Completed, Shell
from orchestrator.text import MIB

AskPassword = Callable[[], str]
_UNASKED = ("sh", "-c", '[ "$(id -u)" = 0 ] && exec "$@"; exec sudo -n "$@"', "sh")
# With -k, sudo always takes the password's line, so that the command never gets it.
_WITH_PASSWORD = ("env", "LC_ALL=C", "sudo", "-S", "-k", "-p", "")
_asking = threading.Lock()
_accepted: list[str] = []


class _Root(Shell):
    def __init__(self, shell: Shell, password: str | None) -> None:
        super().__init__(shell.node)
        self._shell = shell
        self._prefix = _UNASKED if password is None else _WITH_PASSWORD
        self._first_line = b"" if password is None else password.encode() + b"\n"

    def run(self, argv: Sequence[str], *, deadline: float, stdin: bytes = b"", kept: int = MIB) -> Completed:
        return super().run(argv, deadline=deadline, kept=kept, stdin=self._first_line + stdin)

    def start(self, argv: Sequence[str]) -> Channel:
        return self._shell.start([*self._prefix, *argv])

    def reach(self, host: str, port: int) -> AbstractContextManager[tuple[str, int]]:
        return self._shell.reach(host, port)

    def close(self) -> None:
        """The connection is the caller's."""


def run_as_root(
    shell: Shell,
    files: Mapping[str, tuple[int, str]],
    remove: Sequence[str],
    commands: Sequence[Sequence[str]],
    ask_password: AskPassword | None,
) -> None:
    """Writes `files` (each a mode and a text), then removes files, then runs `commands` until one fails.

    A password that one node accepted is tried on the next before asking again.
    """
    texts = {str(path): content for path, content in files.items()}
    root = _become_root(shell, ask_password)
    outcome = root.call("as_root", deadline=300, files=texts, remove=list(map(str, remove)), commands=commands)
    if reason := outcome.get("refused"):
        raise Refusal(f"{shell.node}: {reason}", code="bad_sudo_rule", node=shell.node)
    if reason := outcome.get("failed"):
        raise OrchestrateError(f"{shell.node}: {reason}", code="node_error", node=shell.node)


def _become_root(shell: Shell, ask_password: AskPassword | None) -> Shell:
    node = shell.node
    done = (root := _Root(shell, None)).run(["true"], deadline=30)
    if not done.status:
        return root
    if done.status == 127:
        raise Refusal(
            f"{node}: sudo is not installed.", "Install it, or log in as root.", code="sudo_denied", node=node
        )
    message = f"{node}: sudo wants a password."
    with _asking:
        for password in _passwords(ask_password):
            # On its own, so that after a wrong one sudo finds nothing more to count as further attempts.
            done = (root := _Root(shell, password)).run(["true"], deadline=60)
            if not done.status:
                _accepted[:] = [password]
                return root
            reason = "wrong password" if "incorrect password" in done.errors else done.complaint.splitlines()[-1]
            message = f"{node}: sudo refused: {reason}."
    fix = "Run this in a terminal and give the right password, or set ORCHESTRATE_SUDO_PASSWORD."
    raise Refusal(message, fix, code="sudo_denied", node=node)


def _passwords(ask_password: AskPassword | None) -> Iterator[str]:
    if given := os.environ.get("ORCHESTRATE_SUDO_PASSWORD"):
        yield given.partition("\n")[0]
    elif ask_password:
        yield from tuple(_accepted)
        yield ask_password().partition("\n")[0]

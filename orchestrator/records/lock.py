"""One thing at a time changes the nodes. The kernel frees the lock when its holder dies, however it dies."""

import fcntl
import os
import signal
import time
from contextlib import suppress
from pathlib import Path
from typing import Literal, Self

from pydantic import Field

from orchestrator.disk import state_dir
from orchestrator.errors import Refusal
from orchestrator.model import Value
from orchestrator.text import duration
from orchestrator.waiting import poll

CANCEL = signal.SIGUSR1
"""Tells the holder to stop its ranks too. SIGTERM only makes it give way."""
LONGEST_ROLLOUT_SECONDS = 12 * 3600
"""Its downloads included."""
_HOLDER_BYTES = 1024
# Long enough for a step that is under way, such as stopping a unit, to finish.
_GIVE_WAY_SECONDS = 30


class Holder(Value):
    format: Literal[1] = 1
    pid: int = Field(default_factory=os.getpid)
    user: str
    doing: str
    number: int | None = None
    """The rollout to attach to or, in the lock of pulls, the pull."""
    automatic: bool = False
    """A person's command may pre-empt it."""
    since: float = Field(default_factory=time.time)


class Lock:
    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor

    @classmethod
    def try_take(cls, patience: float = 0.3, file: Path | None = None) -> Self | None:
        """Whoever only asks who holds the lock has it for an instant, hence the default patience.

        Without `file`, it is the lock on the ranks and the state.
        """
        file = file or state_dir() / "lock"
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor = os.open(file, os.O_RDWR | os.O_CREAT, 0o600)
        if not poll(lambda: _flock(descriptor, fcntl.LOCK_EX), deadline=patience):
            os.close(descriptor)
            return None
        lock = cls(descriptor)
        lock.sign(None)
        return lock

    def sign(self, holder: Holder | None) -> None:
        # Overwriting in place at a fixed size needs no free space.
        with suppress(OSError):
            os.pwrite(self.descriptor, (holder.model_dump_json() if holder else "").encode().ljust(_HOLDER_BYTES), 0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self.descriptor)


def _flock(descriptor: int, mode: int) -> bool:
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def current_holder(lock_file: Path | None = None) -> Holder | None:
    try:
        with (lock_file or state_dir() / "lock").open("rb") as file:
            if _flock(file.fileno(), fcntl.LOCK_SH):
                return None
            return Holder.model_validate_json(file.read())
    except FileNotFoundError:
        return None
    except ValueError:
        return Holder(pid=0, user="someone", doing="starting a command", since=0)


def pull_lock() -> Path:
    return state_dir() / "pulls/lock"


def rollout_under_way() -> int | None:
    holder = current_holder()
    return holder.number if holder else None


def take_lock(user: str, doing: str, *, pre_empt: bool = True, patience: float = 0) -> Lock:
    """Automatic work gives way. Another person's does not, and is awaited for `patience`."""
    lock = Lock.try_take()
    for farewell in (signal.SIGTERM, signal.SIGKILL):
        if lock or ((holder := current_holder()) and not (holder.automatic and pre_empt)):
            break
        if holder:
            with suppress(ProcessLookupError):
                os.kill(holder.pid, farewell)
        lock = Lock.try_take(_GIVE_WAY_SECONDS if holder else 1)
    if not (lock := lock or Lock.try_take(patience)):
        raise _busy(current_holder())
    lock.sign(Holder(user=user, doing=doing))
    return lock


def refuse_if_busy() -> None:
    if (holder := current_holder()) and holder.pid and not holder.automatic:
        raise _busy(holder)


def _busy(holder: Holder | None) -> Refusal:
    if holder is None or not holder.pid:
        return Refusal("Another command is just starting or ending.", "Try again.", code="busy")
    message = f"{holder.user} has been {holder.doing} for {duration(time.time() - holder.since)}"
    if holder.number is None:
        return Refusal(f"{message}.", "Try again when that is done.", code="busy")
    fix = "`orchestrate attach` follows it, and `orchestrate cancel` aborts it."
    return Refusal(f"{message} (rollout {holder.number}).", fix, code="busy")

"""One thing at a time changes the nodes. The kernel frees the lock when its holder dies, however it dies."""

import fcntl
import os
import signal
import time
from contextlib import suppress
from typing import Literal, Self

from pydantic import Field
from tenacity import Retrying, retry_if_result, stop_after_delay, wait_fixed

from orchestrator.disk import state_dir
from orchestrator.errors import Refusal
from orchestrator.model import Value
from orchestrator.text import duration

CANCEL = signal.SIGUSR1
"""Tells the holder to stop its ranks too. SIGTERM only makes it give way."""
_HOLDER_BYTES = 1024
# Long enough for a step that is under way, such as stopping a unit, to finish.
_GIVE_WAY_SECONDS = 30


class Holder(Value):
    format: Literal[1] = 1
    pid: int = Field(default_factory=os.getpid)
    user: str
    doing: str
    number: int | None = None
    """The rollout to attach to."""
    automatic: bool = False
    """A person's command may pre-empt it."""
    since: float = Field(default_factory=time.time)


class Lock:
    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor

    @classmethod
    def try_take(cls, patience: float = 0.3) -> Self | None:
        """Whoever only asks who holds the lock has it for an instant, hence the default patience."""
        state_dir().mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor = os.open(state_dir() / "lock", os.O_RDWR | os.O_CREAT, 0o600)
        busy = retry_if_result(lambda taken: not taken)
        attempts = Retrying(
            retry=busy, stop=stop_after_delay(patience), wait=wait_fixed(0.02), retry_error_callback=lambda _: False
        )
        if not attempts(_flock, descriptor, fcntl.LOCK_EX):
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


def current_holder() -> Holder | None:
    try:
        with (state_dir() / "lock").open("rb") as file:
            if _flock(file.fileno(), fcntl.LOCK_SH):
                return None
            return Holder.model_validate_json(file.read())
    except FileNotFoundError:
        return None
    except ValueError:
        return Holder(pid=0, user="someone", doing="starting a command", since=0)


def rollout_under_way() -> int | None:
    holder = current_holder()
    return holder.number if holder else None


def take_lock(user: str, doing: str, *, pre_empt: bool = True) -> Lock:
    """Automatic work gives way. Another person's does not."""
    lock = Lock.try_take()
    for farewell in (signal.SIGTERM, signal.SIGKILL):
        if lock or ((holder := current_holder()) and not (holder.automatic and pre_empt)):
            break
        if holder:
            with suppress(ProcessLookupError):
                os.kill(holder.pid, farewell)
        lock = Lock.try_take(_GIVE_WAY_SECONDS if holder else 1)
    if not lock:
        raise _busy(current_holder())
    lock.sign(Holder(user=user, doing=doing))
    return lock


def _busy(holder: Holder | None) -> Refusal:
    if holder is None or not holder.pid:
        return Refusal("Another command is just starting or ending.", "Try again.", code="busy")
    message = f"{holder.user} has been {holder.doing} for {duration(time.time() - holder.since)}"
    if holder.number is None:
        return Refusal(f"{message}.", "Try again when that is done.", code="busy")
    fix = "`orchestrate attach` follows it, and `orchestrate cancel` aborts it."
    return Refusal(f"{message} (rollout {holder.number}).", fix, code="busy")

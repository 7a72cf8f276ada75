"""One thing at a time changes the nodes. The kernel frees the lock when its holder dies, however it dies."""

import fcntl
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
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
LENT_AFTER_SECONDS = 5.0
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
        self.descriptor, self.held = descriptor, True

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

    @contextmanager
    def lent_during_download(self) -> Iterator[None]:
        """If the body takes long, `down` and repairs may have the lock meanwhile. If it raises, they may keep it."""
        holder, receipts = current_holder(), []

        def lend() -> None:
            if holder and not holder.automatic and (receipt := Lock.try_take(file=_receipt_file())):
                receipt.sign(holder)
                receipts.append(receipt)
                self.held = False
                fcntl.flock(self.descriptor, fcntl.LOCK_UN)

        timer = threading.Timer(LENT_AFTER_SECONDS, lend)
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            timer.join()
        if holder and receipts:
            with take_lock(holder.user, holder.doing, patience=LONGEST_ROLLOUT_SECONDS) as again:
                os.dup2(again.descriptor, self.descriptor, inheritable=False)
            self.held = True
            self.sign(holder)
            os.close(receipts[0].descriptor)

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


def _receipt_file() -> Path:
    return state_dir() / "pulls/rollout.lock"


def lender() -> Holder | None:
    """The rollout that has lent out the lock while it downloads."""
    return current_holder(_receipt_file())


def rollouts_under_way() -> list[Holder]:
    """A person's first. The lender is asked twice, since it may lend or take back the lock in between."""
    holders = (lender(), current_holder(), lender())
    return list({holder.number: holder for holder in holders if holder and holder.number}.values())


def rollout_under_way() -> int | None:
    return next((holder.number for holder in rollouts_under_way()), None)


def is_under_way(number: int) -> bool:
    return any(holder.number == number for holder in rollouts_under_way())


def take_lock_for_rollout(user: str, doing: str) -> Lock:
    if holder := lender():
        raise _busy(holder)
    lock = take_lock(user, doing)
    # A rollout may have lent it out while this command waited for it.
    if holder := lender():
        os.close(lock.descriptor)
        raise _busy(holder)
    return lock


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

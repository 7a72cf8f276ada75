"""Taking the lock on a person's behalf."""

import os
import signal
import time
from contextlib import suppress

from orchestrator.errors import Refusal
from orchestrator.records.lock import Holder, Lock, current_holder
from orchestrator.text import duration

# Long enough for a step that is under way, such as stopping a unit, to finish.
_GIVE_WAY_SECONDS = 30


def take_turn(user: str, doing: str, *, pre_empt: bool = True) -> Lock:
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
    lock.sign(Holder(pid=os.getpid(), user=user, doing=doing, since=time.time()))
    return lock


def _busy(holder: Holder | None) -> Refusal:
    if holder is None or not holder.pid:
        return Refusal("Another command is just starting or ending.", "Try again.", code="busy")
    message = f"{holder.user} has been {holder.doing} for {duration(time.time() - holder.since)}"
    if holder.number is None:
        return Refusal(f"{message}.", "Try again when that is done.", code="busy")
    fix = "`orchestrate attach` follows it, and `orchestrate cancel` aborts it."
    return Refusal(f"{message} (rollout {holder.number}).", fix, code="busy")

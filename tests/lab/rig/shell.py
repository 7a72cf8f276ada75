"""Running commands inside a node or the controller."""

import os
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

from .cache import LabError

SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


def wait_for(condition, what="the condition", timeout=60, interval=0.05):
    """Return the first true value of `condition()`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise LabError(f"waited {timeout} s for {what}")
        time.sleep(interval)
    return value


def stat_fields(pid, proc=Path("/proc")):
    """The fields of a process's `stat` file from its state on. The name before them may hold spaces and brackets."""
    return (proc / str(pid) / "stat").read_text().rpartition(")")[2].split()


def start_time(pid, proc=Path("/proc")):
    """With the id, this names one process for good. None once it has ended."""
    try:
        fields = stat_fields(pid, proc)
    except OSError:
        return None
    return None if fields[0] == "Z" else fields[19]


class Process(subprocess.Popen):
    """A signal reaches the command itself, not the nsenter that waits for it."""

    def send_signal(self, sig):
        if self.poll() is None:
            with suppress(OSError):
                entered = Path(f"/proc/{self.pid}/comm").read_text() == "nsenter\n"
                children = subprocess.run(["pgrep", "-P", str(self.pid)], capture_output=True).stdout.split()
                os.kill(int(children[0]) if entered and children else self.pid, sig)


class Shell:
    """`run` and `popen` for a place that can say how to enter it. A script is bash text, or a list of words."""

    name: str

    def enter(self, user, env):
        raise NotImplementedError

    def popen(self, script, user=None, env=None, **options):
        words = ["bash", "-c", script] if isinstance(script, str) else [str(word) for word in script]
        defaults = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        text = {"encoding": "utf-8", "errors": "replace"}
        command = [*self.enter(user, env or {}), *words]
        return Process(command, start_new_session=True, **{**defaults, **text, **options})

    def run(self, script, user=None, check=True, timeout=120, input=None, env=None):
        with self.popen(script, user, env, stdin=subprocess.DEVNULL if input is None else subprocess.PIPE) as process:
            try:
                out, err = process.communicate(input, timeout)
            except BaseException as error:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                if not isinstance(error, subprocess.TimeoutExpired):
                    raise
                printed = ((error.stdout or b"") + (error.stderr or b"")).decode(errors="replace")
                raise LabError(f"{self.name}: still running after {timeout} s: {script}\n{printed[-4000:]}") from None
        if check and process.returncode:
            raise LabError(f"{self.name}: exit {process.returncode}: {script}\n{(out + err)[-4000:]}")
        return subprocess.CompletedProcess(script, process.returncode, out, err)


def clean_env(**variables):
    """Nothing of the caller's environment gets in: no proxy, token or agent."""
    return [
        "env",
        "-i",
        "--default-signal=INT",
        "LANG=C.UTF-8",
        *(f"{name}={value}" for name, value in variables.items()),
    ]

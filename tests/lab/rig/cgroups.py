"""Every process of a lab is in a control group of that lab, so it can be ended without knowing what it is."""

import errno
from pathlib import Path

from .shell import wait_for

ROOT = Path("/sys/fs/cgroup")
HYBRID = (ROOT / "unified").is_dir()


def folders(name):
    """The group in the unified hierarchy, then in systemd's old one where the machine has it."""
    roots = [ROOT / "unified", ROOT / "systemd"] if HYBRID else [ROOT]
    return [root / "orchestrate-lab" / name for root in roots]


def joining(*groups):
    """The start of a command line that runs the rest inside these groups."""
    join = 'while [ "$1" != -- ]; do mkdir -p "$1" && echo 0 >"$1/cgroup.procs" || exit; shift; done; shift; exec "$@"'
    return ["sh", "-c", join, "sh", *map(str, groups), "--"]


def members(group):
    try:
        return [int(pid) for pid in (group / "cgroup.procs").read_text().split()]
    except OSError:
        return []


def kill(group):
    def empty():
        try:
            (group / "cgroup.kill").write_text("1")
            return "populated 0" in (group / "cgroup.events").read_text()
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENODEV):
                raise
            return True

    wait_for(empty, f"the processes in {group} to end", interval=0.01)


def remove(name):
    def removed(group):
        try:
            for folder in sorted(group.glob("**/"), reverse=True):
                folder.rmdir()
        except OSError as error:
            if error.errno not in (errno.EBUSY, errno.ENOENT):
                raise
        return not group.exists()

    kill(folders(name)[0])
    for group in folders(name):
        wait_for(lambda group=group: removed(group), f"{group} to empty")

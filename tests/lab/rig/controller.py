"""The laptop: this machine's programs, with the lab's network and a home folder of its own."""

import shutil
import subprocess
import sys
from pathlib import Path

from . import cgroups, network
from .cache import LabError, call
from .rootfs import UID, USER
from .shell import SYSTEM_PATH, Shell, clean_env, wait_for

# One process keeps the controller's namespaces alive, and commands enter them.
HOLDER = """
mount --bind "$1/passwd" /etc/passwd
mount --bind "$1/hosts" /etc/hosts
echo laptop >/proc/sys/kernel/hostname
touch "$1/ready"
exec sleep infinity
"""


class Controller(Shell):
    name = "laptop"

    def __init__(self, lab):
        self.lab, self.netns = lab, network.namespace(lab.name, "controller")
        self._folder = lab.folder / "controller"
        self.home, self.work = self._folder / "home", self._folder / "work"
        self._group = cgroups.folders(f"{lab.name}/controller")[0]

    def _holder_pid(self):
        return next(iter(cgroups.members(self._group / "holder")), None)

    @property
    def is_up(self):
        return self._holder_pid() is not None

    def enter(self, user, env):
        if user not in (None, "root") or not self.is_up:
            raise LabError("the controller runs commands as root, while its lab is up")
        namespaces = ["nsenter", "-t", str(self._holder_pid()), "--mount", "--net", "--uts"]
        path = f"{Path(sys.executable).parent}:{SYSTEM_PATH}"
        variables = {"PATH": path, "HOME": self.home, "USER": "root", "LOGNAME": "root", **env}
        start = [*cgroups.joining(self._group / "commands"), *namespaces, "env", f"--chdir={self.work}"]
        return [*start, *clean_env(**variables)]

    def create(self):
        for folder in (self.home / ".ssh", self.work):
            folder.mkdir(parents=True)
        shutil.chown(self.work, UID, UID)
        call("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", self.name, "-f", self._folder / "id_ed25519")
        shutil.copy(self._folder / "id_ed25519.pub", self.home / ".ssh")
        # OpenSSH finds ~/.ssh through the password file, not through $HOME.
        others = [line for line in Path("/etc/passwd").read_text().splitlines() if not line.startswith("root:")]
        (self._folder / "passwd").write_text("\n".join([f"root:x:0:0::{self.home}:/bin/bash", *others, ""]))
        (self._folder / "hosts").write_text(self.lab.hosts())

    def start(self):
        unshare = ["nsenter", f"--net=/run/netns/{self.netns}", "unshare", "--mount", "--uts", "--propagation=slave"]
        command = [*cgroups.joining(self._group / "holder"), *unshare, "sh", "-ec", HOLDER, "sh", self._folder]
        quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        subprocess.run(["setsid", "--fork", *command], cwd="/", env={"PATH": SYSTEM_PATH}, check=True, **quiet)
        wait_for((self._folder / "ready").exists, "the controller to start")

    def reset(self):
        cgroups.kill(self._group / "commands")
        # The working folder itself stays, because the nodes have it mounted.
        call("find", self.home, self.work, "-mindepth", "1", "-delete")
        ssh = self.home / ".ssh"
        ssh.mkdir(mode=0o700)
        for name in ("id_ed25519", "id_ed25519.pub"):
            shutil.copy(self._folder / name, ssh)
        (ssh / "known_hosts").write_text(self.lab.known_hosts())
        (ssh / "config").write_text(f"Host *\n    User {USER}\n")

"""The release and this checkout, side by side on the lab's laptop."""

import os
import tarfile

from tests.lab.driving import STATE, llama_server, next_report, reports
from tests.lab.rig import Lab, rootfs, wait_for
from tests.lab.rig.lab import MAIN
from tests.lab.rig.recipes import MODEL
from tests.released.compare import printed_json, shape
from tests.released.release import STATE_ARCHIVE

CRASH = "--set env.FAST_CRASH_RANK=1"
_STORED = ("state.json", "records", "secrets", "repair.sh", "lock")


class Install:
    """The code in the folder `release`, or else this checkout. It remembers the JSON that each command printed."""

    def __init__(self, lab, release=None):
        self.lab, self.release, self.printed = lab, release, {}

    def run(self, line):
        if self.release is None:
            return self.lab.orchestrate(*line.split())
        env = {"PYTHONPATH": self.release, "ORCHESTRATE_WHEELS": rootfs.wheels(self.release)}
        return self.lab.controller.run(["python", "-P", "-c", MAIN, *line.split()], env=env, check=False, timeout=600)

    def __call__(self, line, expect=0):
        done, words = self.run(f"{line} --json"), line.split()
        assert done.returncode == expect and "Traceback" not in done.stderr, done.stderr + done.stdout[:2500]
        printed = printed_json(words, done.stdout)
        self.printed.setdefault(words[0] + " --detach" * ("--detach" in words), []).append(printed)
        return printed

    def shapes(self):
        return {command: shape(results)["[]"] for command, results in self.printed.items()}


def repaired(lab):
    """Kills the worker's rank, and gives the report of the repair that the timer then starts."""
    newest = reports(lab)[-1]["number"]
    lab.worker.run("docker kill orchestrate-chat-spark-b")
    report = next_report(lab, newest)
    wait_for(lambda: lab.head.run(f"flock -ns {STATE}/lock true", check=False).returncode == 0, "the repair to end")
    assert (report["verdict"], report["trigger"], report["restarted"]) == ("ready", "repair", True), report
    return report


def run_the_other_commands(install):
    """Those that a day's use leaves out. It starts with `chat` running, and ends with the tool uninstalled."""
    lab = install.lab
    install("doctor chat")
    install("pull chat")
    lab.head.run(f"cp -rL {MODEL} {MODEL}-on-the-head")
    assert install(f"plan chat --set model={MODEL}-on-the-head")["copies"]
    install("logs chat -n 3")
    install("autostart off")
    assert install("down --all")["stopped"]
    install("up chat --set env.FAST_LOAD_SECONDS=300 --detach")
    wait_for(lambda: "rolling_out" in install.run("status --json").stdout, "the rollout to show")
    install("status", 3)
    install("cancel")
    install("attach", 130)
    install("uninstall --yes")
    lab.worker.run(f"docker run --detach --name theirs --volume {MODEL}:/m:ro {llama_server(8002)}")
    assert install("init spark-a spark-b -o ./drafted.yaml --no-sudo-rule")["services"]


def _archive_state(lab):
    def anonymous(entry):
        bare = entry.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)
        return None if entry.name.endswith(".reserve") else bare

    with tarfile.open(STATE_ARCHIVE, "w:xz") as archive:
        for name in _STORED:
            archive.add(lab.head.path(f"{STATE}/{name}"), name, filter=anonymous)


def capture_in_lab(release):
    """Writes the state archive, and gives the keys of the commands that need nodes."""
    with Lab(f"capture-{os.getpid()}") as lab:
        lab.inventory()
        lab.recipe("chat")
        lab.recipe("small", "llamacpp", port=8001)
        old = Install(lab, release)
        old("up chat")
        old("up chat --set args.max-model-len=1024")
        old(f"up chat {CRASH}", 1)
        old("check")
        old("rollback 1")
        old("up small --alongside")
        old("autostart on --every 1")
        repaired(lab)
        old("status")
        _archive_state(lab)
        run_the_other_commands(old)
        return old.shapes()

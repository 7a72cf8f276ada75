"""The README's and the walk-through's own commands, typed on a laptop whose home has nothing but SSH keys.

Only what lies behind the names is the lab's: the shipped recipes' image is the fast engine, their models are the toy,
and the package index is a folder of wheels.
"""

import json
import re
import shlex
import shutil
import sys

import pytest
import yaml

from tests.lab.driving import reports
from tests.lab.rig import engines, recipes, wait_for
from tests.lab.rig.cache import cached, call
from tests.lab.rig.rootfs import CHECKOUT
from tests.lab.rig.shell import SYSTEM_PATH

TOOLS = ("pipx==1.21.8", "hatchling==1.33.0")
SHIPPED = ("qwen3-small", "qwen35-122b-native")
INSTALL = "pipx install ."


def commands(page):
    """Each line of the page's `sh` blocks, less its comment."""
    blocks = re.findall(r"^```sh\n(.*?)^```", (CHECKOUT / page).read_text(), re.MULTILINE | re.DOTALL)
    return [re.sub(r"\s+# .*", "", line) for block in blocks for line in block.splitlines()]


def pipx():
    def build(folder):
        pip = (engines.tools() / "bin/pip", "--python", sys.executable)
        call(*pip, "download", "--only-binary", ":all:", "-d", folder / "wheels", *TOOLS)
        call(sys.executable, "-m", "venv", "--without-pip", folder / "venv")
        call(*pip[:2], folder / "venv/bin/python", "install", "--no-index", "-f", folder / "wheels", TOOLS[0])
        (folder / "bin").mkdir()
        (folder / "bin/pipx").symlink_to(folder / "venv/bin/pipx")

    return cached("pipx", " ".join([*TOOLS, sys.version]), build)


@pytest.fixture
def clone(tmp_path):
    """A repository of the files as they are now, committed or not."""
    folder = tmp_path / "orchestrate"
    for name in call("git", "-C", CHECKOUT, "ls-files", "-z").split("\0"):
        if (CHECKOUT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / name, folder / name)
    for words in ("init -q", "add .", "-c user.name=lab -c user.email=lab@localhost commit -qm files"):
        call("git", "-C", folder, *words.split())
    return folder


@pytest.fixture
def type_in(clean_lab):
    """Runs a line as a new user would: no `orchestrate` on the PATH, and none of its variables set."""
    for name in SHIPPED:
        recipe = yaml.safe_load((CHECKOUT / f"recipes/{name}.yaml").read_text())
        folder, image = f"/srv/models/{recipe['model']}", recipe["container"]["image"]
        for node in clean_lab.nodes:
            node.run(f"mkdir -p {folder} && cp -rL {recipes.MODEL}/. {folder} && docker tag lab/fast {image}")
    tools = pipx()
    env = {
        "PATH": f"{clean_lab.controller.home}/.local/bin:{tools}/bin:{SYSTEM_PATH}",
        "PIP_NO_INDEX": "1",
        "PIP_FIND_LINKS": f"{clean_lab.wheels()} {tools}/wheels",
    }

    def run(line, folder, check=True):
        done = clean_lab.controller.run(f"cd {shlex.quote(str(folder))} && {line}", env=env, check=check, timeout=600)
        print(f"$ {line}\n{done.stderr}{done.stdout}")
        assert "Traceback" not in done.stderr
        return done.stdout

    assert not run("command -v orchestrate", "/", check=False)
    return run


def is_a_request(line):
    return line == 'eval "$(orchestrate connect curl)"'


def who_answered(printed):
    reply = json.loads(printed)
    assert "Paris" in reply["choices"][0]["message"]["content"]
    return reply["model"]


@pytest.mark.slow
def test_the_walkthrough_leads_to_an_answer_a_swap_and_a_reboot(lab, type_in, clone):
    answered = []
    for line in commands("docs/walkthrough.md"):
        rebooted = [node for node in lab.nodes if line == f"ssh -t {node.name}.local sudo reboot"]
        # A reboot may cut the login before it reports success, and a lab node needs its power button.
        printed = type_in(line, clone, check=not rebooted)
        for node in rebooted:
            wait_for(lambda node=node: not node.is_up, f"{node.name} to shut down", timeout=180)
            node.power_cut()
        if rebooted and not any(node.is_up for node in lab.nodes):
            lab.each(lambda node: node.boot())
        if is_a_request(line):
            answered.append(who_answered(printed))
    assert answered == ["Qwen/Qwen3-1.7B", "Qwen/Qwen3.5-122B-A10B-FP8", "Qwen/Qwen3.5-122B-A10B-FP8"]
    assert [(one["deployment"], one["trigger"], one["verdict"]) for one in reports(lab)] == [
        ("qwen3-small", "up", "ready"),
        ("qwen35-122b-native", "up", "ready"),
        ("qwen35-122b-native", "boot", "ready"),
    ]


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_readme_leads_to_an_answer(lab, type_in, clone, tmp_path, source):
    given = f"git+file://{clone}"
    if source == "wheel":
        call("env", "-C", clone, sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path)
        (given,) = tmp_path.glob("*.whl")
    first, second, install, *rest = commands("README.md")
    assert (first, second, install) == ("make demo", "make test", INSTALL)
    type_in(install.replace(".", str(given)), lab.controller.home)
    shutil.rmtree(clone)
    printed = {line: type_in(line, lab.controller.home) for line in rest}
    assert [who_answered(text) for line, text in printed.items() if is_a_request(line)] == ["Qwen/Qwen3-1.7B"]

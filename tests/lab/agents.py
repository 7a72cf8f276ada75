"""The real Codex and opencode, set up as `connect` says, with a scratch home and no reporting."""

import json
import subprocess

from orchestrator.cli.clients import CLIENTS, Target
from tests.lab.rig.cache import cached, call

CODEX, OPENCODE = "@openai/codex@0.169.0", "opencode-ai@1.19.5"
QUESTION = "What is the capital of France?"
QUIET_CODEX = "check_for_update_on_startup = false\nanalytics.enabled = false\nfeedback.enabled = false\n"
_OFF = ("AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD", "SHARE", "CLAUDE_CODE")
QUIET_OPENCODE = {"DO_NOT_TRACK": "1", "OPENCODE_PURE": "1"} | {f"OPENCODE_DISABLE_{what}": "1" for what in _OFF}


def _installed(name, package, pattern):
    def install(folder):
        call("npm", "install", "--no-audit", "--no-fund", "--ignore-scripts", "--prefix", folder, package)

    return min(cached(name, package, install).glob(pattern))


def codex():
    return _installed("codex", CODEX, "node_modules/@openai/*/vendor/*/bin/codex")


def opencode():
    return _installed("opencode", OPENCODE, "node_modules/opencode-linux-*64/bin/opencode")


def _last_event(words, home, env):
    env = {"PATH": "/usr/bin:/bin", "HOME": str(home), "PWD": str(home), **env}
    done = subprocess.run(words, cwd=home, env=env, stdin=subprocess.DEVNULL, capture_output=True, timeout=300)
    return json.loads(done.stdout.splitlines()[-1])


def finish_a_turn(programs, url, model, context, home):
    """For each agent, `works` or `broken`. Call it in a namespace that has only loopback."""
    target = Target(url, model, None, 1800, context=context)
    (home / ".codex").mkdir(parents=True)
    (home / ".codex/config.toml").write_text(QUIET_CODEX + CLIENTS["codex"].settings(target).text)
    (home / "opencode.json").write_text(CLIENTS["opencode"].settings(target).text)
    last = {
        "codex": _last_event([programs["codex"], "exec", "--skip-git-repo-check", "--json", QUESTION], home, {}),
        "opencode": _last_event([programs["opencode"], "run", "--format", "json", QUESTION], home, QUIET_OPENCODE),
    }
    endings = {"turn.completed": "works", "step_finish": "works", "turn.failed": "broken", "error": "broken"}
    return {name: endings[event["type"]] for name, event in last.items()}

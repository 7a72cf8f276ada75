"""The scripts that a rank runs. They end by becoming the engine, so the rank's state and log are the engine's."""

import shlex
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from orchestrator.config.recipe import Guard
from orchestrator.config.spec import Spec
from orchestrator.engines.environment import STALE_IN_IMAGES

_PREAMBLE = 'orchestrate_folder=${BASH_SOURCE[0]%/*}\nset --\nsource "$orchestrate_folder/prepare.sh"'


def shipped(name: str) -> str:
    return (Path(__file__).parent / "rank_files" / name).read_text(encoding="utf-8")


def prepare_script(spec: Spec, venv: str | None, secrets: Mapping[str, str], own_variables: Iterable[str]) -> str:
    """Everything before the engine that a trial must see too. `secrets` maps a variable to a secret's name."""
    recipe = spec.recipe
    empty = [name for name, value in recipe.env.items() if not value]
    lines = [shlex.join(["unset", *(name for name in STALE_IN_IMAGES if name not in own_variables), *empty])]
    if venv:
        lines.append(f'export PATH={shlex.quote(venv)}/bin:"$PATH"')
    if recipe.server.program_folder:
        lines.append(f'export PATH="$PATH:{recipe.server.program_folder}"')
    for name, secret in secrets.items():
        # Going on with an empty value would leave the server open to anyone.
        file = f'"$orchestrate_folder/secrets/{secret}"'
        complaint = f"orchestrate: the secret {secret} is unreadable; set container.user to root or to your own uid"
        lines += [f"[[ -r {file} ]] || {{ echo '{complaint}'; exit 1; }}", f'export {name}="$(<{file})"']
    if spec.mods:
        lines.append(f"orchestrate_mods={'/workspace/mods' if recipe.container else '$PWD/mods'}")
        lines.append('mkdir -p "$orchestrate_mods" 2>/dev/null || orchestrate_mods=$(mktemp -d)')
    for mod in spec.mods:
        name = shlex.quote(mod.name)
        lines += [
            f"echo orchestrate: applying mod {name}",
            f'(export WORKSPACE_DIR=$PWD; cp -R "$orchestrate_folder"/mods/{name} "$orchestrate_mods"/ &&',
            f'  cd "$orchestrate_mods"/{name} && ./run.sh) ||',
            f'  {{ echo orchestrate: mod {name} "failed with status $?"; exit 1; }}',
        ]
    failed = '{ echo "orchestrate: the before script failed with status $?"; exit 1; }'
    lines += [f"eval {shlex.quote(script)} || {failed}" for script in recipe.before]
    return "\n".join(lines) + "\n"


def entry_script(
    command: Sequence[str],
    guard: Guard | None,
    awaited: Sequence[tuple[str, int]],
    first: Sequence[Sequence[str]],
    key_copies: str = "",
) -> str:
    """`awaited` ports must listen, and the `first` commands succeed, before `command` takes over."""
    lines = [_PREAMBLE]
    if guard:
        limits = f"{guard.below // 1024} {round(guard.horizon * 1000)} /proc/meminfo /proc/pressure/memory"
        lines.append(f'bash "$orchestrate_folder/guard.sh" $$ {limits} {guard.stall_below // 1024} &')
    if key_copies:
        lines.append(f'bash "$orchestrate_folder/sweep.sh" $$ {key_copies} &')
    for host, port in awaited:
        lines.append(f"until (: <>{shlex.quote(f'/dev/tcp/{host}/{port}')}) 2>/dev/null; do sleep 0.1; done")
    lines += [f"{shlex.join(step)} || exit" for step in first]
    return "\n".join([*lines, f"exec {shlex.join(command)}\n"])


def trial_script(argv: Sequence[str], deadline: int) -> str:
    # The limit is inside because ending a `docker run` client leaves its container running.
    return f"{_PREAMBLE} >&2\nexec timeout -k 2 {deadline} {shlex.join(argv)}\n"

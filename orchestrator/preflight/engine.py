"""Asks the engine itself, in a throwaway copy of each rank's world."""

import inspect
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from orchestrator.config.models import other_models
from orchestrator.config.spec import Spec
from orchestrator.errors import OrchestrateError
from orchestrator.findings import Finding, errors_in
from orchestrator.nodes.cluster import each
from orchestrator.nodes.runtimes import Mount
from orchestrator.nodes.shell import Completed, script_source
from orchestrator.planning.context import Context
from orchestrator.planning.models import on_node, placed
from orchestrator.planning.plan import Rank, Role
from orchestrator.preflight import answers, cache, loaders
from orchestrator.preflight.found import error, unknown
from orchestrator.preflight.trial import run_trial
from orchestrator.records.events import Event
from orchestrator.staging.holdings import Place
from orchestrator.text import GIB, Redactor, gib

# Importing an engine and its model's code takes up to about 3 GiB, and the model that serves must keep the rest.
_TO_IMPORT, _TO_START = 4 * GIB, GIB
_TRIAL_SECONDS = 300
_WITH_MODS_SECONDS = 1200
# Installing or removing a package touches its site-packages folder.
_STAMP = (
    'PATH=${0:+$0/bin:}$PATH; program=$(command -v "$1"); '
    'stat -Lc "%n %y" "$program" "${program%/*}"/../lib/*/*-packages ~/.local/lib/*/*-packages'
)


def ask_engines(context: Context, ranks: Sequence[Rank], places: Mapping[str, Place]) -> list[Finding]:
    """`places` has the nodes where the model is whole. Servers of one role on one node would answer alike."""
    chosen = {(rank.node, rank.role): _without_absent_model(context, rank) for rank in reversed(ranks)}

    def ask(key: tuple[str, Role]) -> tuple[answers.Answers, list[Finding]]:
        rank, at_once = chosen[key], len([other for other in chosen if other[0] == key[0]])
        # A Ray worker runs no server, and still needs the engine.
        program = next((one for one in ranks if one.role == "head"), rank).command[0]
        return _ask(context, rank, program, places.get(rank.node), at_once)

    asked = each(reversed(chosen), ask)
    for (node, _), (said, _) in asked.items():
        loaders.note_offered(context, node, said)
    findings = [finding for _, found in asked.values() for finding in found]
    return [*findings, *_same_ray({node: said["ray"] for (node, _), (said, _) in asked.items() if said.get("ray")})]


def _same_ray(versions: Mapping[str, str]) -> Iterator[Finding]:
    if len(set(versions.values())) > 1:
        listed = "; ".join(f"{node} has {version}" for node, version in versions.items())
        yield error(
            "version_mismatch", "", f"Ray needs the same versions on every node: {listed}.", "Install the same ones."
        )


def _without_absent_model(context: Context, rank: Rank) -> Rank:
    """Docker refuses to mount a folder that staging has yet to fill."""
    spec, options = context.spec, list(rank.docker_options)
    staged = spec.pins.others | {spec.recipe.model: spec.pins.weights}
    for name, weights in placed(spec, context.facts[rank.node]).items():
        mount = Mount(weights.path, weights.path, read_only=True).option()
        if rank.node not in staged.get(name, {}) and mount in options:
            del options[options.index(mount) - 1 : options.index(mount) + 1]
    return rank.model_copy(update={"docker_options": tuple(options)})


def _paths_of_no_node(spec: Spec) -> list[str]:
    """The image, a volume, a mod or a script has to supply these."""
    return [one.name for one in other_models(spec.recipe) if one.is_full_path and one.name not in spec.pins.others]


def _question(context: Context, rank: Rank, program: str, place: Place | None, *, imports: bool) -> list[str]:
    recipe = context.spec.recipe
    command = list(rank.command) if imports else []
    programs = dict.fromkeys([program, *rank.ray_start[:1]])
    config = place.config if place else {}
    architecture = str(config.get("general.architecture", "")) if imports else ""
    script = Path(__file__).with_name("examine.sh").read_text(encoding="utf-8")
    words = [*(recipe.container.entrypoint if recipe.container else ()), "bash", "-c", script, "examine"]
    words += [
        "\n".join(programs),
        "\n".join(_paths_of_no_node(context.spec) if rank.role in ("head", "decode") else ()),
        "yes" if rank.gpus else "",
        architecture if re.fullmatch(r"[\w.-]{1,64}", architecture, re.ASCII) else "",
    ]
    trial = recipe.program(rank.role).trial
    if isinstance(trial, str):
        return [*words, "bash", trial, *command]
    question = {
        "source": inspect.getsource(trial),
        "function": trial.__name__,
        "command": command,
        # A speculator's folder stands for another model, which vLLM swaps in later.
        "has_model": place is not None and "speculators_config" not in config,
        "ray": bool(rank.ray_start),
    }
    return [*words, "python", script_source("examine"), json.dumps(question)]


def _entries(context: Context, rank: Rank, place: Place | None, question: list[str]) -> tuple[Path, Path]:
    """Where this trial's answers are kept, and the list of the engine's flags, which holds for any model and `args`."""
    spec, facts, installed = context.spec, context.facts[rank.node], rank.image
    if spec.recipe.process:
        venv = on_node(spec.recipe.process.venv or "", facts)
        installed = context.cluster[rank.node].run(["sh", "-c", _STAMP, venv, rank.command[0]], deadline=30).output
    env = {name: value for name, value in rank.env.items() if name != "RAY_TMPDIR"}
    changes = spec.model_dump(mode="json", include={"mods", "patches"})
    world = [installed, rank.docker_options, env, rank.files.get("prepare.sh"), changes]
    machine = [rank.node, facts.kernel, [gpu.uuid for gpu in facts.gpus or ()]]
    setting = spec.recipe.model_dump(mode="json", include={"engine", "container", "env", "before"})
    return (
        cache.entry(context.state, question, world, machine, place and [place.files, place.config]),
        cache.entry(context.state, rank.role == "router", installed, changes, setting, kind="flags"),
    )


def _ask(
    context: Context, rank: Rank, program: str, place: Place | None, at_once: int
) -> tuple[answers.Answers, list[Finding]]:
    recipe, node = context.spec.recipe, rank.node
    world = recipe.container.image if recipe.container else "the engine's environment"
    imports = rank.role != "worker" and bool(recipe.program(rank.role).trial)
    modified = bool(context.spec.mods or recipe.before)
    available = context.facts[node].memory.get("MemAvailable", _TO_IMPORT * at_once) // at_once
    try:
        question = _question(context, rank, program, place, imports=imports)
        entry, flags_entry = _entries(context, rank, place, question)
        if (said := cache.load(entry)) is not None:
            return said, list(answers.judge(rank, world, said))
        findings = []
        if available < (_TO_IMPORT if imports or modified else _TO_START):
            why = f"only {gib(available)} of memory is available, and the model that serves may need it"
            findings.append(unknown(node, "the flags and the architecture" if imports else "the image", why))
            if imports:
                options = (cache.load(flags_entry) or {}).get("options", "").split()
                findings += answers.judge_from_memory(rank, world, options)
            if modified or available < _TO_START:
                return {}, findings
            question = _question(context, rank, program, place, imports=False)
        context.emit(Event(kind="note", text=f"Trying the recipe in {world}", subject=node))
        done = run_trial(context, rank, question, deadline=_WITH_MODS_SECONDS if modified else _TRIAL_SECONDS)
    except OrchestrateError as failure:
        return {}, [unknown(node, "the engine", failure.message)]
    redact = Redactor(value for name, value in context.secrets.items() if name != "HF_ENDPOINT")
    said = answers.read_answers(redact(done.output))
    if "started" not in said:
        return {}, [answers.could_not_start(rank, Completed(done.status, redact(done.output), redact(done.errors)))]
    # Redaction could mangle a flag's name, and a list that lacks a flag which was just accepted is not whole.
    listed = said.pop("options", "")
    is_whole = listed == answers.read_answers(done.output).get("options")
    if "flags" in said and is_whole and not answers.strange_flags(rank.command, listed.split()):
        cache.save(flags_entry, {"options": listed})
    judged = list(answers.judge(rank, world, said))
    # An error is asked about again each time, since its cure may lie outside what the entry depends on.
    if answers.is_settled(said) and not errors_in(judged) and not findings:
        cache.save(entry, said)
    return said, [*findings, *judged]

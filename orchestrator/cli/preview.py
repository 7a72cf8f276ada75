"""The commands that do a part of a rollout and stop nothing."""

import shlex
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from orchestrator.cli.shared import (
    Alongside,
    InventoryOption,
    Json,
    OptionalRecipe,
    RecipeArgument,
    Settings,
    console,
    failing_cleanly,
    note,
    print_json,
    say,
)
from orchestrator.errors import Exit
from orchestrator.text import gib

if TYPE_CHECKING:
    from orchestrator.findings import Finding
    from orchestrator.planning.plan import Plan


def plan(
    recipe: RecipeArgument,
    inventory: InventoryOption = None,
    settings: Settings = None,
    offline: Annotated[bool, typer.Option("--offline", help="Contact no host.")] = False,
    alongside: Alongside = False,
    as_json: Json = False,
) -> None:
    """Show what `up` would stop, copy and run, changing nothing.

    Example: orchestrate plan qwen35-122b --offline -i two-sparks
    """
    with failing_cleanly(as_json):
        from orchestrator.authoring.load import load_spec
        from orchestrator.cli import connection
        from orchestrator.config.load import load_inventory
        from orchestrator.findings import errors_in
        from orchestrator.operations.preview import offline_plan, online_plan
        from orchestrator.remote.head import connect

        where = load_inventory(inventory, allow_example=offline)
        spec, warnings = load_spec(recipe, where, settings or (), strict=False)
        if offline:
            planned = offline_plan(spec)
        else:
            request, secrets = connection.new_request("up", alongside=alongside), connection.own_secrets(spec)
            with connect(where, note) as head:
                planned = connection.with_workers(
                    head, lambda: head.call(online_plan, spec, secrets, request, lambda _: None)
                )
        planned = planned.model_copy(update={"findings": (*planned.findings, *warnings)})
        if as_json:
            print_json(planned.model_dump(mode="json"))
        else:
            say("\n".join(_plan_lines(planned)))
            _show(list(planned.findings))
        raise typer.Exit(Exit.REFUSED if errors_in(planned.findings) else Exit.DONE)


def _plan_lines(planned: "Plan") -> Iterator[str]:
    yield f"{planned.deployment} will serve at {planned.endpoint}"
    if planned.offline:
        yield "Offline: what to stop and copy, interface names, RDMA devices and the model's path come from the nodes."
    if planned.unchanged:
        yield "The running ranks already match, so `up` would only probe them."
    yield from (f"stop  {stop.node}: {stop.kind} {stop.name} ({stop.reason})" for stop in planned.stops)
    for copy in planned.copies:
        size = f", {gib(copy.size)}" if copy.size else ""
        yield f"copy  {copy.what} {copy.name}{size}: {copy.source} to {copy.node}"
    for rank in planned.ranks:
        yield f"\n{rank.name} ({rank.role}{'' if rank.name == rank.node else f' on {rank.node}'})"
        # Labels and variables would drown the rest; the variables follow, and --json has it all.
        options = [*("docker", "run"), *rank.docker_options, rank.image] if rank.image else rank.run
        yield f"  in       {shlex.join(options)}"
        yield from (f"  env      {name}={shlex.quote(value)}" for name, value in rank.env.items())
        yield from (f"  secret   {name}" for name in rank.secrets)
        yield from (f"  mod      {name}" for name in planned.mods)
        yield from (f"  before   {script}" for script in planned.before)
        if rank.ray_start and rank.ray_start != rank.command:
            yield f"  first    {shlex.join(rank.ray_start)}"
        yield f"  command  {shlex.join(rank.command)}"
        yield from (f"  after    {script}" for script in planned.after if rank == planned.ranks[0])


def _show(findings: list["Finding"]) -> None:
    from orchestrator.reports.terminal import render_findings

    if findings:
        console().print(render_findings(findings))


def doctor(
    recipe: OptionalRecipe = None,
    inventory: InventoryOption = None,
    settings: Settings = None,
    alongside: Alongside = False,
    as_json: Json = False,
) -> None:
    """Run the pre-flight checks alone: of the nodes, and of a recipe if one is given.

    Example: orchestrate doctor qwen35-122b
    """
    with failing_cleanly(as_json):
        from orchestrator.authoring.load import load_spec
        from orchestrator.cli import connection
        from orchestrator.cli.progress import showing_progress
        from orchestrator.findings import errors_in
        from orchestrator.operations import preview

        with connection.at_head(inventory) as head, showing_progress() as show:
            if recipe:
                spec, warnings = load_spec(recipe, head.inventory, settings or ())
                request, secrets = connection.new_request("up", alongside=alongside), connection.own_secrets(spec)
                findings = connection.with_workers(
                    head, lambda: head.call(preview.doctor, spec, secrets, request, show)
                )
                findings += warnings
            else:
                findings = connection.with_workers(head, lambda: head.call(preview.check_nodes, head.inventory, show))
        errors = errors_in(findings)
        findings = [*errors, *(finding for finding in findings if finding not in errors)]
        if as_json:
            found = [finding.model_dump() for finding in findings]
            print_json({"format": 1, "verdict": "refused" if errors else "passed", "findings": found})
        else:
            say("`up` would be refused." if errors else "Nothing stands in the way.")
            _show(findings)
        raise typer.Exit(Exit.REFUSED if errors else Exit.DONE)


def pull(
    recipe: RecipeArgument,
    inventory: InventoryOption = None,
    settings: Settings = None,
    refresh: Annotated[bool, typer.Option("--refresh", help="Take the newest image and weights.")] = False,
    as_json: Json = False,
) -> None:
    """Put a recipe's image and weights on its nodes, while the old model serves.

    Example: orchestrate pull qwen35-122b --refresh
    """
    with failing_cleanly(as_json):
        from orchestrator.authoring.load import load_spec
        from orchestrator.cli import connection
        from orchestrator.cli.progress import showing_progress
        from orchestrator.operations.pull import pull as stage

        with connection.at_head(inventory) as head, showing_progress() as show:
            spec, _ = load_spec(recipe, head.inventory, settings or (), strict=False)
            secrets, user = connection.own_secrets(spec), connection.whoami()
            pins, findings = connection.with_workers(head, lambda: head.call(stage, spec, secrets, user, refresh, show))
        if as_json:
            found = [finding.model_dump() for finding in findings]
            print_json({"format": 1, **pins.model_dump(mode="json"), "findings": found})
        else:
            for node, weights in pins.weights.items():
                say(f"{node}: {weights.path}" + (f", image {pins.images[node][:19]}" if pins.images else ""))
            _show(findings)

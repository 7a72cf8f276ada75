"""The commands that start, follow and abort a rollout."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated

import typer

from orchestrator.cli.shared import (
    Alongside,
    Deployment,
    InventoryOption,
    Json,
    RecipeArgument,
    Settings,
    Yes,
    failing_cleanly,
    note,
    print_json,
    say,
)
from orchestrator.errors import Refusal

if TYPE_CHECKING:
    from orchestrator.config.spec import Spec
    from orchestrator.records.store import Request
    from orchestrator.remote.head import Head

Detach = Annotated[bool, typer.Option("--detach", help="Return once the rollout has started.")]


def up(
    recipe: RecipeArgument,
    inventory: InventoryOption = None,
    settings: Settings = None,
    restart: Annotated[bool, typer.Option("--restart", help="Relaunch even if the running ranks match.")] = False,
    no_rollback: Annotated[bool, typer.Option("--no-rollback", help="Leave a failed rollout up.")] = False,
    alongside: Alongside = False,
    detach: Detach = False,
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """Stop what is stale, launch a recipe, and prove that it works.

    Example: orchestrate up qwen35-122b --set args.max-model-len=8192
    """
    with failing_cleanly(as_json):
        from orchestrator.authoring.load import load_spec
        from orchestrator.cli import connection

        with connection.at_head(inventory) as head:
            from orchestrator.operations.submit import start_up

            spec, warnings = load_spec(recipe, head.inventory, settings or ())
            connection.warn(warnings)
            request = connection.new_request(
                "up", restart=restart, restore_on_failure=not no_rollback, alongside=alongside
            )
            secrets = connection.own_secrets(spec)
            request = request if yes else _approved(head, spec, secrets, request)
            _roll_out(head, lambda: head.call(start_up, spec, secrets, request), detach, as_json)


def rollback(
    number: Annotated[int | None, typer.Argument(help="By default, the last one that passed before this.")] = None,
    inventory: InventoryOption = None,
    detach: Detach = False,
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """Go back to a recorded rollout that passed, with its own image and weights.

    Example: orchestrate rollback 12
    """
    with failing_cleanly(as_json):
        from orchestrator.cli import connection

        with connection.at_head(inventory) as head:
            from orchestrator.operations.submit import rollback_target, start_rollback

            source, spec = head.call(rollback_target, number)
            spec = spec.model_copy(update={"inventory": head.inventory})
            note(f"Going back to rollout {source} of {spec.name}.")
            request, secrets = connection.new_request("rollback", replays=source), connection.own_secrets(spec)
            request = request if yes else _approved(head, spec, secrets, request)
            _roll_out(
                head, lambda: head.call(start_rollback, source, head.inventory, secrets, request), detach, as_json
            )


def check(deployment: Deployment = None, inventory: InventoryOption = None, as_json: Json = False) -> None:
    """Probe the running deployment again, and record the result.

    Example: orchestrate check
    """
    with failing_cleanly(as_json):
        from orchestrator.cli import connection

        with connection.at_head(inventory) as head:
            from orchestrator.operations.submit import start_check

            _roll_out(head, lambda: head.call(start_check, deployment, connection.new_request("check")), False, as_json)


def attach(inventory: InventoryOption = None, as_json: Json = False) -> None:
    """Follow the rollout under way. If it has ended meanwhile, show how.

    Example: orchestrate attach
    """
    with failing_cleanly(as_json):
        from orchestrator.cli import connection

        with connection.at_head(inventory) as head:
            from orchestrator.operations import history
            from orchestrator.records.lock import rollout_under_way

            if number := head.call(rollout_under_way):
                connection.finish(head, connection.follow(head, number), as_json)
            report, damaged = head.call(history.report, None)
            connection.warn(damaged)
            note("No rollout is under way. This is how the last one ended.")
            connection.finish(head, report, as_json)


def cancel(inventory: InventoryOption = None, as_json: Json = False) -> None:
    """Abort the rollout under way, and stop the ranks that it launched.

    Example: orchestrate cancel
    """
    with failing_cleanly(as_json):
        from orchestrator.cli import connection

        with connection.at_head(inventory) as head:
            from orchestrator.operations import submit

            if not (number := head.call(submit.cancel)):
                raise Refusal("No rollout is under way.", "`orchestrate down` stops what runs.", code="not_running")
            report = connection.follow(head, number)
            if as_json:
                print_json(report.model_dump(mode="json"))
            else:
                say(f"Rollout {number} of {report.deployment}: {report.summary}")


def _approved(head: "Head", spec: "Spec", secrets: dict[str, str], request: "Request") -> "Request":
    """In a terminal, asks before other people's servers are stopped."""
    from orchestrator.cli import connection
    from orchestrator.records.lock import current_holder

    if not connection.can_ask() or ((holder := head.call(current_holder)) and not holder.automatic):
        return request
    from orchestrator.operations.preview import online_plan

    plan = connection.with_workers(head, lambda: head.call(online_plan, spec, secrets, request, lambda event: None))
    unlisted = [stop for stop in plan.stops if stop.confirm]
    for stop in unlisted:
        way_back = f"To bring it back: {stop.restart}" if stop.restart else "It CANNOT be brought back once stopped."
        note(f"{stop.node}: {stop.kind} {stop.name} is {stop.reason}. {way_back}")
    if unlisted:
        connection.confirm("Stop them?" if len(unlisted) > 1 else "Stop it?")
    return request.model_copy(update={"approved": tuple(stop.key for stop in unlisted)})


def _roll_out(head: "Head", start: Callable[[], int], detach: bool, as_json: bool) -> None:
    from orchestrator.cli import connection

    head.ensure_workers()
    number = start()
    if detach and as_json:
        print_json({"format": 1, "number": number})
    elif detach:
        say(f"Rollout {number} has started. `orchestrate attach` follows it.")
    else:
        report = connection.follow(head, number)
        if (
            report.verdict == "refused"
            and report.findings[0].code in connection.ACCESS_CODES
            and not head.is_this_machine
        ):
            head.ensure_workers(again=True)
            report = connection.follow(head, start())
        connection.finish(head, report, as_json)

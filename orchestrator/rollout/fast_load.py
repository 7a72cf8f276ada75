"""Sees a fast load through: frees the page cache behind it, and if it dies, clears the way for one plain try."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from orchestrator.config.spec import Loading
from orchestrator.errors import OrchestrateError
from orchestrator.findings import errors_in
from orchestrator.planning.context import Context
from orchestrator.records.files import save
from orchestrator.records.journal import Journal
from orchestrator.records.loaders import DeadLoader, dead_loader_file
from orchestrator.records.state import load_state
from orchestrator.records.store import Record
from orchestrator.rollout.control import Control
from orchestrator.rollout.evict import evict
from orchestrator.rollout.loader import with_loader
from orchestrator.rollout.prepare import Prepared, assess_request, look_around, unapproved, waived
from orchestrator.rollout.teardown import tear_down
from orchestrator.rollout.verify import Outcome
from orchestrator.rollout.watch import Watch

_RELEASE_SECONDS = 2
# Faults of the network, the node, the image or the recipe. A lack of memory during the load may well be the loader's.
_NOT_THE_LOADER = (
    {"link_down", "port_in_use", "address_not_local", "interface_wrong", "gid_empty", "rdma_unreachable"}
    | {"rdma_unavailable", "version_mismatch", "ray_missing", "ray_auth_failed", "ray_address_mismatch"}
    | {"ray_head_unreachable", "ray_join_failed", "ray_placement_failed"}
    | {"free_memory_low", "memory_unbalanced", "too_few_gpus", "gpu_unavailable", "docker_refused", "driver_too_old"}
    | {"command_not_found", "wrong_cpu_architecture", "toolchain_too_old", "kernel_unsupported", "unknown_architecture"}
    | {"mod_failed", "script_failed", "context_too_long", "remote_code_required", "model_not_divisible"}
    | {"vocabulary_missing"}
)


def _fast(context: Context) -> Loading | None:
    return context.spec.loader if context.spec.loader and context.spec.loader.args else None


@contextmanager
def releasing_page_cache(context: Context) -> Iterator[None]:
    """The cache shares the GPU's memory, and the driver can fail while the kernel still calls it available."""
    over = threading.Event()

    def release(node: str, path: str) -> None:
        last = False
        while not last:
            last = over.wait(_RELEASE_SECONDS)
            with suppress(OrchestrateError):
                context.cluster[node].call("page_cache", deadline=30, folder=path)

    pinned = context.spec.pins.weights if _fast(context) else {}
    threads = [
        threading.Thread(target=release, args=(node, weights.path), daemon=True)
        for node, weights in pinned.items()
        if node in context.facts and context.facts[node].unified_memory
    ]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        over.set()


def may_be_the_loader(context: Context, watch: Watch, failure: Outcome) -> bool:
    """A second load is dear, so it is not spent on a fault that any loader would meet."""
    codes = {found.code for found in errors_in(failure.findings)}
    if not _fast(context) or watch.out_of_reach or codes & _NOT_THE_LOADER:
        return False
    return bool(watch.exits) or any(text.startswith("loading weights") for text in watch.reached.values())


def fall_back(prepared: Prepared, failure: Outcome, record: Record, journal: Journal, control: Control) -> Prepared:
    """Stops the dead ranks, keeps their logs, and waits for their memory. Gives what to launch in their place."""
    context, cause = prepared.context, failure.findings[0]
    spec, dead = context.spec, context.spec.loader.name if context.spec.loader else ""
    journal.note(f"the load with {dead} failed, so trying once with the plain loader: {cause.message}")
    journal.phase("fall back")
    tear_down(context.cluster, [node.name for node in spec.nodes], spec.name)
    kept = record.logs / "fast"
    with suppress(OSError):
        kept.mkdir()
        for log in record.logs.glob("*.log"):
            log.rename(kept / log.name)
    control.halt.clear()
    control.stop_if_requested()
    plain = Loading(name="plain", why=f"{dead} died in rollout {record.number}", instead_of=dead, rollout=record.number)
    state = load_state()
    context = look_around(with_loader(context, plain).spec, context.cluster, context.secrets, state, journal.emit)
    # Whatever has appeared since was not agreed to.
    request = record.request().model_copy(update={"approved": ()})
    assessment = assess_request(context, request, state, record.number)
    if errors := errors_in([*waived(spec, request, assessment.plan.findings), *unapproved(assessment, request)]):
        message = f"The load with {dead} failed: {cause.message} A plain one could not follow: {errors[0].message}"
        raise OrchestrateError(message, errors[0].fix, code=errors[0].code, node=errors[0].node)
    # The report goes on naming what the rollout stopped at first.
    plan = assessment.plan.model_copy(update={"stops": prepared.assessment.plan.stops})
    record.save("spec", context.spec)
    record.save("plan", plan)
    evict(context, assessment, record, control.halt)
    message = f"The load with {dead} failed, so the plain loader was tried. {cause.message}"
    fix = f"`orchestrate logs --rollout {record.number}` shows both tries."
    found = cause.model_copy(update={"code": "fast_load_failed", "severity": "warning", "message": message, "fix": fix})
    return replace(
        prepared,
        context=with_loader(prepared.context, plain),
        assessment=replace(assessment, plan=plan),
        findings=[found, *prepared.findings],
    )


def remember_what_died(context: Context, number: int) -> None:
    """For when the server answers: only a plain load that works shows that the loader was at fault."""
    spec, loading = context.spec, context.spec.loader
    if loading and loading.rollout == number:
        dead = DeadLoader(loader=loading.instead_of, rollout=number, image=spec.recipe.image, model=spec.recipe.model)
        with suppress(OrchestrateError, OSError):
            save(dead_loader_file(spec), dead)

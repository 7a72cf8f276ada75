"""The expected model answers, and only to those who hold the key."""

from orchestrator.readiness.client import Client
from orchestrator.readiness.fault import Fault
from orchestrator.readiness.probe import Probe
from orchestrator.readiness.reading import transport_fault
from orchestrator.readiness.reply import Reply, dig, list_at
from orchestrator.readiness.server import TINY_REQUESTS, names_in


def identity(probe: Probe) -> str:
    run, server, wanted = probe.run, probe.run.server, probe.run.expected.model
    reply = probe.record(run.client.fetch("/v1/models", timeout=run.expected.token_timeout))
    # Listing models is optional, so only failures that a completion would share end the run here.
    if (fault := transport_fault(reply)) and (reply.status in (None, 200, 401, 403) or "Loading" in reply.error):
        raise fault
    entries = [entry for entry in list_at(reply.document, "data") if names_in(entry)]
    if not entries:
        return "The server lists no models."
    entry = next((entry for entry in entries if wanted is None or wanted in names_in(entry)), None)
    server.describe(entry or entries[0])
    if entry is None:
        served = ", ".join(names_in(entry)[0] for entry in entries)
        raise Fault("wrong_model", f"Expected {wanted}, but the server has", reply, served)
    server.model = wanted or names_in(entry)[0]
    # vLLM lists each of a model's names as an entry, and signs its replies with the first.
    server.names += names_in(entries[0]) if dig(entry, "root") and entry["root"] == dig(entries[0], "root") else ()
    return "The server lists the model."


def check_author(probe: Probe, reply: Reply) -> None:
    """Two servers can share a port, so the one that lists the model need not be the one that answers."""
    server = probe.run.server
    if not (server.model and reply.model):
        return
    author, *names = (name.lower().rpartition("/")[2] for name in (reply.model, server.model, *server.names))
    if not any(name in author or author in name for name in names):
        fault = Fault("wrong_model", f"Asked for {server.model}, but the reply is from", reply, reply.model)
        # A gateway may name the model behind its alias.
        probe.note(fault, "error" if probe.run.expected.model and (server.engine or not server.names) else "warning")


def key(probe: Probe, task: str | None) -> str:
    run = probe.run
    stranger = Client(run.client.url, None, run.client.cancelled)
    path, body = TINY_REQUESTS[task or "chat"]
    body = {"model": run.server.model, **body}
    reply = probe.record(stranger.fetch(path, body, timeout=run.expected.token_timeout))
    if reply.status in (401, 403):
        for route in run.server.api.unguarded_routes:
            other = probe.record(stranger.fetch(route, body, timeout=run.expected.token_timeout))
            if other.status == 200 and not other.failure:
                probe.note(Fault("route_without_key", f"{route} runs the model without the key.", other), "warning")
                return f"A request without the key is refused, but not on {route}."
        return "A request without the key is refused."
    if reply.status is None and (fault := transport_fault(reply)):
        raise Fault("server_busy", "A request without the key was neither refused nor answered.", fault.reply)
    raise Fault("key_not_enforced", f"A request without the key got HTTP {reply.status}, not 401.", reply)

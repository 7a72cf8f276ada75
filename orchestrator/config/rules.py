"""What a recipe or an inventory must satisfy beyond its types.

These are not validators on the models, so that a stricter release still reads the specs that an older one recorded.
"""

import ipaddress
import re
from collections.abc import Iterator

from orchestrator.config.command import PASS_THE_KEY, command_problems
from orchestrator.config.inventory import Inventory, parse_destination
from orchestrator.config.recipe import Group, Recipe
from orchestrator.config.tree import KeyPath, Problem
from orchestrator.engines import ENGINES
from orchestrator.engines.flags import Args, Flags

HUB_NAME = re.compile(r"(?!.*\.\.)\w[\w.-]*(/\w[\w.-]*)?(:\w[\w./-]*)?", re.ASCII)
_USER = re.compile(r"[\w][\w.@\\$-]*")
_HOST = re.compile(r"\w[\w.-]*")


def recipe_problems(recipe: Recipe) -> Iterator[Problem]:
    yield from _model(recipe)
    yield from _runtime(recipe)
    yield from command_problems(recipe)
    yield from _flags(recipe.server.flags, recipe.args, ("args",))
    yield from _topology(recipe)
    for name in set(recipe.secrets) & set(recipe.env):
        yield Problem(("env", name), f"{name} is both a secret and in `env`.", "Remove it from `env`.")


def _model(recipe: Recipe) -> Iterator[Problem]:
    if not recipe.model_is_path and not HUB_NAME.fullmatch(recipe.model):
        fix = "Write `owner/name`, or a path on the nodes that starts with / or ~."
        if recipe.model.startswith("."):
            fix = "The nodes have no current folder: give the path there in full, starting with / or ~."
        yield Problem(("model",), f"{recipe.model!r} is neither a Hugging Face name nor a full path.", fix)
    if recipe.revision is not None and not re.fullmatch(r"(?!.*\.\.)\w[\w./-]*", recipe.revision):
        yield Problem(("revision",), f"{recipe.revision!r} is not a revision.", "Give a branch, a tag or a commit.")
    for index, name in enumerate(recipe.extra_models):
        if not HUB_NAME.fullmatch(name):
            fix = "Write `owner/name`. Mount a folder with `container.volumes`."
            yield Problem(("extra_models", index), f"{name!r} is not a Hugging Face name.", fix)


def _runtime(recipe: Recipe) -> Iterator[Problem]:
    container = recipe.container
    if (container is None) == (recipe.process is None):
        fix = "Keep either `container: {image: NAME}` for Docker or `process: {venv: FOLDER}` for plain processes."
        yield Problem(("process",), "A recipe needs exactly one of `container` and `process`.", fix)
    if container is None:
        if recipe.patches:
            yield Problem(("patches",), "`patches` are mounts, so they need a container.", "Use a mod instead.")
        return
    if not re.fullmatch(r"[A-Za-z0-9\[][\w.:/@\[\]-]*", container.image, re.ASCII):
        yield Problem(("container", "image"), f"{container.image!r} is not an image's name.", "Write NAME[:TAG].")
    if container.user is not None and not re.fullmatch(r"\w[\w.-]*(:\w[\w.-]*)?", container.user):
        yield Problem(("container", "user"), f"{container.user!r} is not a user.", "Write NAME or UID[:GID].")
    for index, volume in enumerate(container.volumes):
        if not re.fullmatch(r"[^:-][^:]*:/[^:]*(:[\w,]+)?", volume):
            fix = "Write HOST:CONTAINER or HOST:CONTAINER:ro, with a full path in the container."
            yield Problem(("container", "volumes", index), f"{volume!r} is not a mount.", fix)
    for target in recipe.patches:
        if not target.startswith("/") or target.endswith("/") or ":" in target or ".." in target.split("/"):
            fix = "Write `/full/path/in/the/container: file-beside-the-recipe`."
            yield Problem(("patches", target), f"{target!r} is not a file's full path.", fix)


def _flags(flags: Flags, args: Args, path: KeyPath) -> Iterator[Problem]:
    for key in args:
        if fix := flags.owned_fix(key):
            yield Problem((*path, key), f"orchestrate sets the flag `{key}` itself.", fix, "owned_flag")
    for name in flags.sizes:
        if (found := flags.find(args, name)) and not flags.count(args, name):
            yield Problem((*path, found), f"`{found}` cannot be {args[found]!r}.", "Give a whole number from 1.")


def _repeats(values: object, path: KeyPath) -> Iterator[Problem]:
    if isinstance(values, tuple) and (not values or len(set(values)) < len(values)):
        yield Problem(path, f"`{path[-1]}` is empty or names something twice.", "List each one once.")


def _topology(recipe: Recipe) -> Iterator[Problem]:
    yield from _repeats(recipe.nodes, ("nodes",))
    yield from _repeats(recipe.gpus, ("gpus",))
    if recipe.ray and not recipe.server.runs_on_ray:
        able = " or ".join(str(engine) for engine in ENGINES.values() if engine.runs_on_ray)
        yield Problem(("ray",), f"Only {able} runs on Ray.", "Remove `ray`.")
    if recipe.ray and recipe.ray.port == recipe.port:
        yield Problem(("port",), f"Ray and the server both want port {recipe.port}.", "Change `port` or `ray.port`.")
    if not recipe.server.spans_nodes and recipe.node_count > 1:
        yield Problem(("nodes",), f"{recipe.server} runs on one node.", "Set `nodes: 1`.")
    if recipe.prefill or recipe.decode or recipe.router:
        yield from _disaggregation(recipe)
    elif recipe.server.flags.sizes and recipe.node_count:
        yield from _fit(recipe)


def _fit(recipe: Recipe) -> Iterator[Problem]:
    needed, nodes = recipe.server.flags.parallel_size(recipe.args), recipe.node_count
    flag = recipe.server.flags.sizes[0]
    if needed % nodes:
        message = f"The parallel sizes come to {needed} GPU(s), which {nodes} nodes cannot share equally."
        yield Problem(("nodes",), message, f"Set `{flag}: {nodes}` in `args`, or change `nodes`.", "parallel_mismatch")
    each = len(recipe.gpus) if isinstance(recipe.gpus, tuple) else recipe.gpus
    if each and each * nodes < needed:
        message = f"The parallel sizes come to {needed} GPUs, but the recipe takes {each * nodes}."
        yield Problem(("gpus",), message, f"Change `gpus`, `nodes` or `{flag}`.", "parallel_mismatch")


def _disaggregation(recipe: Recipe) -> Iterator[Problem]:
    present = "prefill" if recipe.prefill else "decode" if recipe.decode else "router"
    if not recipe.server.router:
        able = next(engine for engine in ENGINES.values() if engine.router)
        yield Problem((present,), f"`{present}` needs {able}.", f"Set `engine: {able.name}`, or remove it.")
    elif not (recipe.prefill and recipe.decode):
        yield Problem((present,), "`prefill` and `decode` go together.", "Give both, or neither and no `router`.")
    else:
        yield from _group(recipe, "prefill", recipe.prefill)
        yield from _group(recipe, "decode", recipe.decode)
        if recipe.router:
            yield from _flags(recipe.server.router.flags, recipe.router.args, ("router", "args"))


def _group(recipe: Recipe, role: str, group: Group) -> Iterator[Problem]:
    flags = recipe.server.flags
    yield from _flags(flags, group.args, (role, "args"))
    yield from _repeats(group.gpus, (role, "gpus"))
    needed = flags.parallel_size(recipe.args | group.args)
    if len(group.gpus) % group.servers or len(group.gpus) < needed * group.servers:
        message = f"{group.servers} {role} server(s) of {needed} GPU(s) each do not fit {len(group.gpus)} GPU(s)."
        yield Problem((role, "gpus"), message, f"Change `gpus`, `servers` or `{flags.sizes[0]}`.", "parallel_mismatch")
    if group.node and isinstance(recipe.nodes, tuple) and group.node not in recipe.nodes:
        yield Problem((role, "node"), f"{group.node} is not among the recipe's `nodes`.", "Add it there.")


def pairing_problems(recipe: Recipe, inventory: Inventory) -> Iterator[Problem]:
    """What is wrong only on this inventory."""
    yield from access_problems(recipe, inventory)
    if (flag := recipe.server.key_file_flag) and inventory.api_key:
        for path, part in ((), recipe), (("prefill",), recipe.prefill), (("decode",), recipe.decode):
            if part and flag in part.args:
                message = (
                    f"{recipe.server} takes one `{flag}` file, and orchestrate uses it for the inventory's `api_key`."
                )
                fix = "Move that file's settings into `args`."
                yield Problem((*path, "args", flag), message, fix, "owned_flag")


def access_problems(recipe: Recipe, inventory: Inventory) -> Iterator[Problem]:
    engine, gateway = recipe.server, inventory.gateway
    if gateway and gateway.port == recipe.port and recipe.command and "port" not in recipe.own_command.placeholders:
        message = f"The gateway has port {recipe.port}, and this server cannot be moved: it is not given {{port}}."
        yield Problem(("command",), message, "Pass {port} to its flag for the port.", "port_not_passed")
    if inventory.api_key and not (engine.key_variable or engine.key_files):
        message = "The inventory has an `api_key` that this server would not get, so it would be open to anyone."
        fix = f"{PASS_THE_KEY} " if engine.from_recipe else ""
        fix += "A server that takes no key needs an inventory without `api_key`."
        yield Problem(("engine",), message, fix, "key_not_passed")
    elif recipe.command and engine.key_files and not inventory.api_key:
        fix = "Name a secret in the inventory's `api_key`, or remove {key_file} and its flag."
        yield Problem(("command",), "The recipe uses {key_file}, but the inventory has no key.", fix, "key_not_passed")


def inventory_problems(inventory: Inventory) -> Iterator[Problem]:
    if not inventory.nodes:
        yield Problem(("nodes",), "The inventory has no nodes.", "Add one, as in `- {name: spark, ssh: spark.local}`.")
    if inventory.user is not None and not _USER.fullmatch(inventory.user):
        yield Problem(("user",), f"{inventory.user!r} is not a user's name.", "Give the name that you log in with.")
    if not _is_address(inventory.listen):
        fix = "Write 127.0.0.1 for the head alone, 0.0.0.0 for every network, or one of the head's addresses."
        yield Problem(("listen",), f"{inventory.listen!r} is not an IP address.", fix)
    if inventory.gateway and inventory.gateway.port < 1024:
        message = f"The gateway runs without root, so it cannot have port {inventory.gateway.port}."
        yield Problem(("gateway", "port"), message, "Give it a port above 1023, such as 4000.")
    caches = {("nodes", index, "hf_cache"): node.hf_cache for index, node in enumerate(inventory.nodes)}
    for place, folder in (*caches.items(), (("models",), inventory.models)):
        if folder is not None and not folder.startswith(("/", "~")):
            yield Problem(place, f"{folder!r} is not a full path.", "Start it with / or ~.")
    for key, hook in ("webhook", inventory.webhook), ("heartbeat", inventory.heartbeat):
        if hook is not None and not re.fullmatch(r"https?://\S+|[A-Za-z_]\w*", hook, re.ASCII):
            yield Problem((key,), f"`{key}` is neither a URL nor a secret's name.", "Start a URL with https://.")
    yield from _nodes(inventory)


def _nodes(inventory: Inventory) -> Iterator[Problem]:
    seen: set[tuple[str, object]] = set()
    for index, node in enumerate(inventory.nodes):
        if node.ssh is not None and not _is_destination(node.ssh):
            fix = "Write [user@]host[:port], with an IPv6 address in brackets if a port follows."
            yield Problem(("nodes", index, "ssh"), f"{node.ssh!r} is not an SSH destination.", fix)
            continue
        if node.interconnect is not None and not _is_address(node.interconnect):
            fix = "Give the node's address on the fast link, without a /prefix, as in 192.168.100.10."
            yield Problem(("nodes", index, "interconnect"), f"{node.interconnect!r} is not an IP address.", fix)
        unique = {"name": node.name, "ssh": inventory.destination(node), "interconnect": node.interconnect}
        for key, value in unique.items():
            if value is not None and (key, value) in seen:
                message = f"Two nodes have the same `{key}`, {getattr(node, key)}."
                yield Problem(("nodes", index, key), message, "Give each node its own.")
            seen.add((key, value))


def _is_address(text: str) -> bool:
    try:
        ipaddress.ip_address(text)
    except ValueError:
        return False
    return re.fullmatch(r"[\w.:%-]+", text) is not None


def _is_destination(text: str) -> bool:
    try:
        to = parse_destination(text)
    except ValueError:
        return False
    shape = re.fullmatch(r"(.+@)?(\[[^]@]+\](:[0-9]+)?|[^][@]*[^][@:])", text)
    return bool(shape and (_HOST.fullmatch(to.host) or _is_address(to.host)) and _USER.fullmatch(to.user or "x"))

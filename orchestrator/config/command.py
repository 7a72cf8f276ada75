"""A recipe's own `command`: how it is read, and what it must satisfy."""

import re
import shlex
from collections.abc import Iterator

from orchestrator.config.document import refuse_typography
from orchestrator.config.recipe import Recipe
from orchestrator.config.tree import Map, Problem, Text, Tree, bad_file, is_blank
from orchestrator.engines import ENGINES
from orchestrator.engines.base import PLACEHOLDER

_PLACEHOLDERS = ("model", "host", "port", "name", "key_file")
_OPERATOR = re.compile(r"[|&;]{1,2}|<|[12]?>>?(&[12]|/\S+)?")
PASS_THE_KEY = "Set `api_key_env` to the variable that the server reads it from, or give it the file {key_file}."


def command_words(tree: Tree) -> Tree:
    if isinstance(tree, Text):
        refuse_typography(tree)
        try:
            words = shlex.split(re.sub(r"(?m)^[ \t]*#.*\n?|\\\n", "", tree))
        except ValueError as error:
            raise bad_file(tree.where, f"`command` cannot be split: {error}.", "Mend its quotes.") from None
        return [Text(word, tree.where) for word in words]
    return [_bare_placeholder(item) for item in tree] if isinstance(tree, list) else tree


def _bare_placeholder(item: Tree) -> Tree:
    """YAML reads an unquoted `{model}` as a map."""
    if isinstance(item, Map) and len(item) == 1 and all(map(is_blank, item.values())):
        return Text(f"{{{next(iter(item))}}}", item.where)
    return item


def command_problems(recipe: Recipe) -> Iterator[Problem]:
    if not recipe.server.from_recipe:
        able = next(name for name, engine in ENGINES.items() if engine.from_recipe)
        for key in ("command", "served_name", "api_key_env"):
            if getattr(recipe, key):
                message = f"`{key}` is for `engine: {able}`; orchestrate writes the command of {recipe.server} itself."
                yield Problem((key,), message, f"Set `engine: {able}`, or remove it and use `args`.")
    elif not recipe.command or not recipe.command[0]:
        fix = "Add the server's command line, as in `command: my-server {model} --host {host} --port {port}`."
        yield Problem(("engine",), f"`engine: {recipe.engine}` needs a `command`.", fix)
    elif "=" in recipe.command[0] or recipe.command[0].startswith(("-", "~")):
        fix = "Start with the program's name or its full path, and put variables under `env`."
        yield Problem(("command",), "`command` does not start with a program, and no shell runs it.", fix)
    for index, word in enumerate(recipe.command):
        at = ("command", index)
        if unknown := [name for name in PLACEHOLDER.findall(word) if name not in _PLACEHOLDERS]:
            fix = f"Use {', '.join(f'{{{name}}}' for name in _PLACEHOLDERS)}. In `args`, other braces stay as they are."
            yield Problem(at, f"{{{unknown[0]}}} is an unknown placeholder.", fix)
        if _OPERATOR.fullmatch(word):
            fix = "Keep only the server's own call. Put earlier steps under `before`; its output is logged anyway."
            yield Problem(at, f"`{word}` needs a shell, and no shell runs `command`.", fix)
        if re.match(r"--api[-_]key(=|$)", word):
            fix = f"Name a secret in the inventory's `api_key`. {PASS_THE_KEY}"
            yield Problem(at, "A key on a command line shows in plans and process lists.", fix, "owned_flag")
    if recipe.api_key_env in recipe.env:
        yield Problem(("api_key_env",), f"{recipe.api_key_env} is in `env` too.", "Remove it from `env`.")


def command_traps(recipe: Recipe) -> Iterator[Problem]:
    used = recipe.own_command.placeholders
    if recipe.command and "host" not in used:
        message = "The server is not given {host}, so it may be open to more networks than the inventory's `listen`."
        yield Problem(("command",), message, "Pass {host} to its flag for the address.", "listen_not_passed")
    if recipe.command and "port" not in used:
        message = f"The server is not given {{port}}, and `up` will wait for it on port {recipe.port}."
        yield Problem(("command",), message, "Pass {port} to its flag for the port.", "port_not_passed")

"""Finding codes, read from source."""

import ast
import re
import tomllib

# Where the released helpers take a code among their arguments.
_PLACES = {"Problem": 3, "bad_file": 3, "note": 1} | dict.fromkeys(
    ("Fault", "error", "warning", "_error", "_warning", "report"), 0
)
_TABLES = ("readiness/advice.py", "rollout/preflight/answers.py")
BUILT_FROM_PARTS = {"unknown_recipe", "unknown_inventory"}
_OUT_OF_PATTERN = {"error", "engine_exception", "generation_hung", "slow_compile", "slow_weight_loading"}


def _signature_codes(package):
    files = (tomllib.loads(path.read_text()) for path in package.rglob("*.toml"))
    return {entry["code"] for file in files for entry in file.get("signature", ()) if "code" in entry}


def _texts(node):
    if isinstance(node, ast.IfExp):
        return _texts(node.body) | _texts(node.orelse)
    return (
        {node.value} if isinstance(node, ast.Constant) and re.fullmatch(r"[a-z][a-z0-9_]+", str(node.value)) else set()
    )


def _given_as_code(node):
    if isinstance(node, ast.keyword) and node.arg == "code":
        return _texts(node.value)
    if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]).rpartition(".")[2] == "code":
        return _texts(node.value)
    if isinstance(node, ast.Call):
        called = node.func.body if isinstance(node.func, ast.IfExp) else node.func
        place = _PLACES.get(ast.unparse(called).rpartition(".")[2], len(node.args))
        return _texts(node.args[place]) if place < len(node.args) else set()
    return set()


def released_codes(package):
    """It knows the release's layout, and no other."""
    found = _signature_codes(package) | BUILT_FROM_PARTS | _OUT_OF_PATTERN
    for path in package.rglob("*.py"):
        found.update(*map(_given_as_code, ast.walk(ast.parse(path.read_text()))))
    for table in _TABLES:
        for statement in ast.parse((package / table).read_text()).body:
            if isinstance(statement, ast.Assign) and isinstance(statement.value, ast.Dict):
                found.update(*map(_texts, statement.value.keys))
    # The probes have a `note` too, which takes a severity in that place.
    return sorted(found - {"warning", "info"})


def possible_codes(package):
    """In any layout: every word that the source holds as a text of its own, other than to compare with."""
    found, pending = _signature_codes(package), [ast.parse(path.read_text()) for path in package.rglob("*.py")]
    while pending:
        node = pending.pop()
        found |= _texts(node)
        pending += () if isinstance(node, ast.Compare) else ast.iter_child_nodes(node)
    return found

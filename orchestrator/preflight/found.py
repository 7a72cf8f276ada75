"""Short ways to state a finding about a node."""

from orchestrator.findings import Finding


def error(code: str, node: str, message: str, fix: str = "") -> Finding:
    return Finding(code=code, severity="error", message=f"{node}: {message}" if node else message, fix=fix, node=node)


def warning(code: str, node: str, message: str, fix: str = "") -> Finding:
    return error(code, node, message, fix).as_warning()


def unknown(node: str, what: str, why: str) -> Finding:
    return warning("check_unknown", node, f"{what} could not be checked: {why.rstrip('.')}.")

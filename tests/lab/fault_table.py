"""A pytest plugin for `make faults`: one row for each fault, with its outcome and its time."""

_rows = {}


def pytest_collection_finish(session):
    for item in session.items:
        case = f" ({item.callspec.id})" if hasattr(item, "callspec") else ""
        _rows[item.nodeid] = {"fault": item.function.__doc__ + case, "outcome": "NOT RUN", "seconds": 0}


def pytest_runtest_logreport(report):
    row = _rows[report.nodeid]
    if report.failed:
        row["outcome"] = "NOT SURVIVED"
    if report.when == "call":
        row.update(seconds=report.duration, **({"outcome": "survived"} if report.passed else {}))


def pytest_sessionfinish(session):
    if any(row["outcome"] != "survived" for row in _rows.values()):
        session.exitstatus = session.exitstatus or 1


def pytest_terminal_summary(terminalreporter):
    for row in _rows.values():
        terminalreporter.write_line(f"{row['fault']:<84} {row['outcome']:<12} {row['seconds']:4.0f} s")

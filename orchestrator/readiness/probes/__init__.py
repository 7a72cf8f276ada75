"""The probes. Each is a function that returns its summary or raises a fault."""

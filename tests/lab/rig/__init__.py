"""The test lab: real nodes and real engines on one small machine. See docs/lab.md."""

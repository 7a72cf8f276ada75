"""Programs that `Shell.call` sends to a node.

Each stands alone on the standard library of Python 3.8 or newer, and has a `main` that takes and returns JSON values.
"""

"""Preparing hosts and clearing them again: `init` and `uninstall`."""

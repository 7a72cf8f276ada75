"""Reaching the head from wherever the command was typed."""

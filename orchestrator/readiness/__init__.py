"""Probes that prove a server works, or name its fault."""

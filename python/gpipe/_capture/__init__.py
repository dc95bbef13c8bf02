"""Runs a module on tensors without contents, and records what it computes as a graph."""

"""Checks and times gpipe's programs on a GPU host. `./dev gpu-kit` copies this package there."""

"""A model that a bad index stops at either end, and a way to stop a program with a signal."""

import signal
import subprocess
import time

import numpy as np

from gpipe_reference.tools import flags
from graphs import Graph
from helpers import UNSAVED

TOKENS = 16
# A long step takes many times as long, so only a program that abandons it ends in time.
PATIENCE = 30


def embedder(folder, width):
    """Its last stage looks up a second input. It computes both indices, so only a step finds one
    out of range."""
    g = Graph()
    tokens, kinds = (
        g.op("Abs", g.batched(g.random.integers(TOKENS, size=24), x)) for x in ("tokens", "kinds")
    )
    x = g.op("Gather", g.weight(g.normal(TOKENS, width)), tokens)
    for _ in range(4):
        x = g.op(
            "Tanh", g.op("MatMul", x, g.weight(g.normal(width, width) / np.float32(width**0.5)))
        )
    x = g.op("MatMul", x, g.weight(g.normal(width, TOKENS)))
    g.output(g.op("Add", x, g.op("Gather", g.weight(g.normal(TOKENS, TOKENS)), kinds, name="kind")))
    return g.save(folder, labels=g.random.integers(TOKENS, size=24))


def interrupt(program, command, log, lines, delay=0.0, stop=signal.SIGINT, **options):
    """Sends a signal once the log has so many lines. Returns the one message."""
    words = [program.path, command, *flags(log=log, threads=1, **options)]
    with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
        try:
            while process.poll() is None and (
                not log.exists() or log.read_text().count("\n") < lines
            ):
                time.sleep(0.005)
            time.sleep(delay)
            process.send_signal(stop)
            message = process.communicate(timeout=PATIENCE)[1].decode()
        finally:
            process.kill()
    message = message.removeprefix(UNSAVED)
    assert (process.returncode, message.count("\n")) == (128 + stop, 1), message
    return message.strip()

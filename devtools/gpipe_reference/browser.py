"""Opens a local page in headless Chromium, through the DevTools protocol on a pipe."""

from __future__ import annotations

import json
import os
import select
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

TIME_LIMIT = 120


def find_chromium() -> str | None:
    names = ["chromium", "chromium-browser", "google-chrome"]
    return next(filter(None, map(shutil.which, names)), None)


class Browser:
    def __init__(self, process: subprocess.Popen[bytes]) -> None:
        assert process.stdin and process.stdout
        self._commands, self._answers = process.stdin, process.stdout
        self._unread, self._last_id = b"", 0
        self._events: list[dict[str, Any]] = []
        self._session: dict[str, str] = {}
        target = self._call("Target.createTarget", url="about:blank")
        self._session = self._call("Target.attachToTarget", flatten=True, **target)
        for domain in ["Page", "Network", "Log"]:
            self._call(f"{domain}.enable")

    def open(self, page: Path, width: int = 1280, scheme: str = "light") -> None:
        self._events.clear()
        screen = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
        self._call("Emulation.setDeviceMetricsOverride", **screen)
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        self._call("Emulation.setEmulatedMedia", features=features)
        self._call("Page.navigate", url=page.resolve().as_uri())
        while not self._seen("Page.loadEventFired"):
            self._events.append(self._receive())

    def evaluate(self, expression: str) -> Any:
        answer = self._call("Runtime.evaluate", expression=expression, returnByValue=True)
        if "exceptionDetails" in answer:
            raise RuntimeError(answer["result"]["description"])
        return answer["result"].get("value")

    def requests(self) -> list[str]:
        return [event["request"]["url"] for event in self._seen("Network.requestWillBeSent")]

    def complaints(self) -> list[str]:
        """What the console shows, such as a load that the page's policy refused."""
        return [event["entry"]["text"] for event in self._seen("Log.entryAdded")]

    def _seen(self, method: str) -> list[Any]:
        return [event["params"] for event in self._events if event.get("method") == method]

    def _call(self, method: str, **parameters: object) -> Any:
        self._last_id += 1
        command = {"id": self._last_id, "method": method, "params": parameters, **self._session}
        self._commands.write(json.dumps(command).encode() + b"\0")
        self._commands.flush()
        while (message := self._receive()).get("id") != self._last_id:
            self._events.append(message)
        if "error" in message:
            raise RuntimeError(f"{method}: {message['error']}")
        return message["result"]

    def _receive(self) -> Any:
        while b"\0" not in self._unread:
            ready, _, _ = select.select([self._answers], [], [], TIME_LIMIT)
            if not ready or not (more := os.read(self._answers.fileno(), 1 << 20)):
                raise RuntimeError("Chromium stopped answering")
            self._unread += more
        message, _, self._unread = self._unread.partition(b"\0")
        return json.loads(message)


@contextmanager
def start_browser(chromium: str) -> Iterator[Browser]:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        options = [
            "--headless",
            "--remote-debugging-pipe",
            f"--user-data-dir={profile}",
            "--disable-gpu",
            "--hide-scrollbars",
            # The browser itself stays off the network too.
            "--disable-background-networking",
            "--no-proxy-server",
            "--host-resolver-rules=MAP * ~NOTFOUND",
            # Chromium's sandbox does not start for root.
            *(["--no-sandbox"] if os.geteuid() == 0 else []),
        ]
        # It reads commands from descriptor 3, and answers on 4.
        command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 >/dev/null 2>&1', "sh", chromium, *options]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
            try:
                yield Browser(process)
            finally:
                process.terminate()

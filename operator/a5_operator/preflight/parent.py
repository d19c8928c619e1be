"""A child's connection to the process that started it."""

from __future__ import annotations

import json
import os
import socket
from typing import Any


class Parent:
    def __init__(self, descriptor: int) -> None:
        os.set_inheritable(descriptor, False)
        self._socket = socket.socket(fileno=descriptor)
        self._lines = self._socket.makefile("rb")
        self._step = ""

    def send(self, kind: str, value: object = None) -> None:
        self._socket.sendall(json.dumps([kind, value]).encode() + b"\n")

    def receive(self) -> Any:
        return json.loads(self._lines.readline())

    def enter(self, step: str) -> None:
        """Tells the parent which step to blame if this process hangs or crashes."""
        if step != self._step:  # A timed run of one call must not wait for the parent.
            self._step = step
            self.send("step", step)

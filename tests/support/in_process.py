"""A worker that stays in this process, for tests that need no isolation and would pay for it."""

import time
from math import inf
from pkgutil import resolve_name


class InProcess:
    def __init__(self, host, *arguments, gpu):
        self.measured = []
        self._host = resolve_name(host)(*arguments)

    def call(self, method, *arguments, deadline=inf, **_):
        self.measured += [arguments[0].kernel] if method == "measure" else []
        value = getattr(self._host, method)(*arguments)
        if method == "measure" and time.monotonic() > deadline:
            raise TimeoutError
        return value

    def stop(self, grace):
        self._host._child.stop()

"""A worker that stays in this process, for tests that need no isolation and would pay for it."""

import time
from math import inf
from pkgutil import resolve_name


class InProcess:
    """`lives` lists, for each start, the kernels that were then measured."""

    def __init__(self, host, *arguments, **_):
        self._make, self._host, self.lives = lambda: resolve_name(host)(*arguments), None, []

    def start(self):
        if self._host is None:
            self._host = self._make()
            self.lives.append([])

    def call(self, method, *arguments, deadline=inf, **_):
        self.start()
        self.lives[-1] += [arguments[0].kernel] if method == "measure" else []
        value = getattr(self._host, method)(*arguments)
        if method == "measure" and time.monotonic() > deadline:
            self.stop()
            raise TimeoutError
        return value

    def stop(self, grace=0):
        host, self._host = self._host, None
        if child := getattr(host, "_child", None):
            child.stop()

"""An object for a worker to hold, that misbehaves on request. It imports no torch."""

import ctypes
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from samebits._core.errors import UsageError
from samebits._core.pulse import beat

SPIN = "import time\nend = time.monotonic() + {}\nwhile time.monotonic() < end: pass"


class Unruly:
    def pid(self):
        return os.getpid()

    def segfault(self):
        ctypes.string_at(0)

    def abort(self):
        print("the last words", file=sys.stderr)
        os.abort()

    def vanish(self):
        os._exit(0)

    def exit(self):
        sys.exit(0)

    def interrupt(self):
        raise KeyboardInterrupt

    def killed(self):
        os.kill(os.getpid(), signal.SIGKILL)

    def close_files(self):
        os.closerange(3, 100)

    def sleep(self):
        time.sleep(600)

    def spin(self):
        while True:
            pass

    def hold_gil(self):
        ctypes.PyDLL(None).sleep(600)

    def wait_for_a_sleeper(self):
        subprocess.run(["sleep", "600"])

    def compile(self, seconds):
        subprocess.run([sys.executable, "-c", SPIN.format(seconds)])

    def plod(self, seconds):
        for _ in range(20 * seconds):
            time.sleep(0.05)
            beat()

    def chatter(self):
        print("x" * 200_000)
        os.write(1, b"from C \xff\n")
        return sys.stdin.read()

    def refuse(self):
        raise UsageError("no")

    def breed(self, then):
        """Leaves a child, a daemon in a session of its own, and a fork that holds the pipes."""
        child = subprocess.Popen(["sleep", "600"]).pid
        launch = ["sh", "-c", "sleep 600 >/dev/null & echo $!"]
        daemon = int(subprocess.check_output(launch, start_new_session=sys.platform == "linux"))
        if not (fork := os.fork()):
            self.sleep()
        Path("pids.tmp").write_text(f"{os.getppid()} {os.getpid()} {child} {daemon} {fork}")
        Path("pids.tmp").rename("pids")
        getattr(self, then)()

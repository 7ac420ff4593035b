"""Real `foe` processes."""

import re
import signal
import subprocess
import sys
import sysconfig
from contextlib import contextmanager
from pathlib import Path
from threading import Event, Thread

FOE = Path(sysconfig.get_path("scripts"), "foe")
PATIENCE_S = 180

# A shell's background job ignores Ctrl-C, and the processes started here would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@contextmanager
def serving(*arguments, **options):
    """Run `foe serve …` or `foe demo …` on a free port, and yield its URL.

    `options`, such as `cwd` and `stdout`, go to Popen. What it logs shows if the test fails.
    """
    command = [FOE, *map(str, arguments), "--port", "0"]
    urls, settled = [], Event()

    def relay(lines):
        for line in lines:
            sys.stderr.write(line)
            if match := re.search(r"Serving on (http://[^\s,]+)", line):
                urls.append(match[1])
                settled.set()
        settled.set()

    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **options) as process:
        reader = Thread(target=relay, args=[process.stderr], daemon=True)
        reader.start()
        try:
            settled.wait(PATIENCE_S)
            assert urls, "the server did not start"
            yield urls[0]
        finally:
            process.send_signal(signal.SIGINT)
            try:
                process.wait(PATIENCE_S)
            finally:
                process.kill()
                reader.join(PATIENCE_S)

"""`monitor.py STOP_AT COMMAND...` runs a command on a pseudoterminal; it prints resource usage and output as JSON.

The command is killed at the first line that contains a non-empty STOP_AT. The monitor is a separate small process
because Linux includes a parent's peak memory in its child's.
"""

import json
import os
import re
import signal
import sys
import termios
import time
from contextlib import suppress

RSS_UNIT = 1 if sys.platform == "darwin" else 1024


def read_terminal(master_fd: int) -> bytes:
    with suppress(OSError):  # Linux reports a closed pseudoterminal as EIO
        return os.read(master_fd, 1 << 16)
    return b""


def run_command(stop_at: str, *command: str) -> dict[str, object]:
    master_fd, slave_fd = os.openpty()
    termios.tcsetwinsize(slave_fd, (24, 120))
    file_actions = [(os.POSIX_SPAWN_DUP2, slave_fd, stream) for stream in (1, 2)]
    start_time = time.perf_counter()
    pid = os.posix_spawn(command[0], command, os.environ, file_actions=file_actions)
    os.close(slave_fd)
    lines: list[tuple[float, str]] = []
    partial_line = ""
    has_exited = False
    try:
        for text in iter(lambda: read_terminal(master_fd).decode(errors="replace"), ""):
            buffer = partial_line + text  # a line that spans two reads has the timestamp of the first
            now = time.perf_counter() - start_time
            segments = re.split(r"[\r\n]", buffer)
            line_start_time = lines.pop()[0] if partial_line else now
            lines += [(now if index else line_start_time, segment) for index, segment in enumerate(segments) if segment]
            partial_line = segments[-1]
            if stop_at and stop_at in buffer:
                break
        else:
            has_exited = True
    finally:
        if not has_exited:
            os.kill(pid, signal.SIGKILL)
        _, status, usage = os.wait4(pid, 0)
    return {
        "status": os.waitstatus_to_exitcode(status) if has_exited else 0,
        "seconds": time.perf_counter() - start_time,
        "cpu_seconds": usage.ru_utime + usage.ru_stime,
        "peak_bytes": usage.ru_maxrss * RSS_UNIT,
        "lines": lines,
    }


if __name__ == "__main__":
    print(json.dumps(run_command(*sys.argv[1:])))

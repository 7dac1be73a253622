"""Runs a command, and writes its seconds, CPU seconds and peak kB to a file. Arguments: FILE COMMAND...

A process starts with its parent's peak memory as its own, so the parent has to be as small as this.
"""

import os
import sys
import time

if __name__ == "__main__":
    start = time.perf_counter()
    _, status, usage = os.wait4(os.posix_spawnp(sys.argv[2], sys.argv[2:], os.environ), 0)
    seconds = time.perf_counter() - start
    with open(sys.argv[1], "w") as file:
        file.write(f"{seconds} {usage.ru_utime + usage.ru_stime} {usage.ru_maxrss}")
    sys.exit(os.waitstatus_to_exitcode(status))

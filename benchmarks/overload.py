"""The tests' healthy runs, on a machine that has two busy processes for each core besides."""

import os
import subprocess
import sys

from common import ROOT

if __name__ == "__main__":
    # Linux may share the cores out by session, so each has its own.
    spin = [sys.executable, "-c", "while True: pass"]
    spinners = [subprocess.Popen(spin, start_new_session=True) for _ in range(2 * os.cpu_count())]
    try:
        status = subprocess.call([sys.executable, "-m", "pytest", "-q", "-m", "healthy", "-n", "11"], cwd=ROOT)
        print(f"Load average {os.getloadavg()[0]:.0f} on {os.cpu_count()} cores.")
    finally:
        for spinner in spinners:
            spinner.kill()
    raise SystemExit(status)

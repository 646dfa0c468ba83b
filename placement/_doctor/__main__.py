"""Runs the check that its argument names, and prints the finding for the parent to read."""

import sys

from placement._doctor import checks, processes

if __name__ == "__main__":
    check = {checks.HARDWARE: checks.hardware, **checks.CHECKS}[sys.argv[1]]
    print(processes.encode(check()))

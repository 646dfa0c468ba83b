"""`python -m placement doctor`: what works on this machine, and what a crossing costs.

| Module | Job |
| --- | --- |
| `checks` | the programs that are tried |
| `__main__` | runs one check, in a process of its own |
| `processes` | starts that process, and says how it ended |
| `report` | runs them all, and prints the table |
"""

from placement._doctor.report import examine

__all__ = ["examine"]

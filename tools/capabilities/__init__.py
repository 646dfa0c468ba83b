"""The parts of `tools/measure_capabilities.py`."""

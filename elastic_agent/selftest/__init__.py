"""A real job on this machine, and faults to inject, for `resilient selftest` and the demo."""

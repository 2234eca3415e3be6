"""Settings for property-based tests, which must pass or fail alike on every machine."""

from hypothesis import HealthCheck, settings

seeded = settings(derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck)

from tests.support.launcher_fixtures import job, loop, own_directory  # noqa: F401

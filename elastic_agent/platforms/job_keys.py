"""Finds the job key: the one that the user has supplied, or else the platform's."""

from collections.abc import Iterator, Mapping

from elastic_agent.platforms import key_files
from elastic_agent.platforms.kubernetes import job_key as kubernetes
from elastic_agent.platforms.plain import Platform
from elastic_agent.platforms.slurm import job_key as slurm
from rendezvous.errors import UsageError
from rendezvous.job_key import KEY_FILE_VARIABLE, KEY_VARIABLE, JobKey
from rendezvous.options import read_secret
from rendezvous.settings import Settings
from rendezvous.store.transport import Login


def key_for_agent(settings: Settings, platform: Platform, environ: Mapping[str, str]) -> JobKey:
    """Return the job's key, creating one if there is none yet."""
    key = _supplied(environ, settings.login) or platform.job_key(is_needed=settings.is_embedded)
    if key:
        return key
    fix = f"Set {KEY_FILE_VARIABLE} to a file that has the same random text on every node"
    if settings.is_embedded:
        places = " or ".join(map(str, key_files.on_this_machine()))
        raise UsageError(f"the job's agents need a key, and none can be made in {places}. {fix}.")
    return JobKey(advice=fix)  # With an external etcd, a plain script needs no common key.


def keys_for_command(environ: Mapping[str, str], login: Login | None) -> Iterator[JobKey]:
    """Yield each existing key that one of this user's jobs may have."""
    if key := _supplied(environ, login):
        yield key
        return
    yield from kubernetes.existing_keys(environ)
    yield from key_files.existing(key_files.on_this_machine())
    yield from slurm.existing_keys(environ)


def _supplied(environ: Mapping[str, str], login: Login | None) -> JobKey | None:
    if text := environ.get(KEY_VARIABLE, "").strip():
        return JobKey(text, origin=KEY_VARIABLE)
    if path := environ.get(KEY_FILE_VARIABLE):
        origin = f"{KEY_FILE_VARIABLE}={path}"
        return JobKey(read_secret(path, origin).strip(), origin=origin)
    return JobKey(login.password.strip(), origin="password_file") if login else None

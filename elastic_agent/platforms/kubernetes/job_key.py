"""The job key of a Kubernetes job."""

from collections.abc import Iterator, Mapping

from rendezvous.job_key import JobKey


def existing_keys(environ: Mapping[str, str]) -> Iterator[JobKey]:
    yield from ()

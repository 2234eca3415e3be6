"""The TLS certificates of an embedded etcd and of its clients.

Each certificate authority's private key is derived from the job key. So an agent issues its own
certificate, the others accept it, and no certificate has to be distributed. The authorities are:

    servers     signs each job's etcd, under the job's name
    agents      signs one job's agents; each job has its own
    operators   signs `resilient` commands, which may not know the job's name
"""

import contextlib
import hashlib
import os
import ssl
from collections.abc import Iterator
from datetime import datetime
from functools import lru_cache
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from rendezvous.job_key import JobKey


class ServerFiles(NamedTuple):
    identity: bytes  # the certificate and its private key, as PEM
    trusted: bytes  # the certificates that vouch for its clients


def server_name(job_id: str) -> str:
    """Return a host name that stands for the job, whose id may be any text."""
    return f"{hashlib.sha256(job_id.encode()).hexdigest()[:32]}.torchrun-resilient.invalid"


def server_files(key: JobKey, job_id: str) -> ServerFiles:
    certificate, private_key = _Authority(key, "servers").issue(server_name(job_id))
    clients = _Authority(key, "agents", job_id), _Authority(key, "operators")
    # etcd's JSON gateway calls etcd itself, with the server's certificate.
    trusted = certificate + b"".join(authority.certificate() for authority in clients)
    return ServerFiles(certificate + private_key, trusted)


@lru_cache(maxsize=16)
def client_context(key: JobKey, job_id: str | None) -> ssl.SSLContext:
    """Return an agent's context for its job, or with no `job_id` an operator's for any job."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = job_id is not None
    context.load_verify_locations(cadata=_Authority(key, "servers").certificate().decode())
    issuer = _Authority(key, "operators") if job_id is None else _Authority(key, "agents", job_id)
    with file_in_memory(b"".join(issuer.issue("client.invalid"))) as descriptor:
        context.load_cert_chain(f"/proc/self/fd/{descriptor}")
    return context


@contextlib.contextmanager
def file_in_memory(content: bytes) -> Iterator[int]:
    """Yield a descriptor of `content`, as `ssl` and etcd read private keys only from files."""
    with open(os.memfd_create("certificate"), "wb", buffering=0) as file:
        file.write(content)
        yield file.fileno()


class _Authority:
    def __init__(self, key: JobKey, role: str, job_id: str | None = None) -> None:
        # Every number of 31 bytes is below the order of the curve.
        number = 1 + int(key.derive("certificate authority", role, job_id)[:62], 16)
        self._private_key = ec.derive_private_key(number, ec.SECP256R1())
        self._name = _name(f"torchrun-resilient {role}")

    def certificate(self) -> bytes:
        may_sign = x509.BasicConstraints(ca=True, path_length=0)
        return self._sign(self._name, self._private_key.public_key(), may_sign)

    def issue(self, host_name: str) -> tuple[bytes, bytes]:
        """Return a new certificate and its private key, as PEM."""
        private_key = ec.generate_private_key(ec.SECP256R1())
        names = x509.SubjectAlternativeName([x509.DNSName(host_name)])
        return (
            self._sign(_name("torchrun-resilient"), private_key.public_key(), names),
            private_key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()),
        )

    def _sign(
        self, subject: x509.Name, key: ec.EllipticCurvePublicKey, extension: x509.ExtensionType
    ) -> bytes:
        return (
            x509.CertificateBuilder()
            .issuer_name(self._name)
            .subject_name(subject)
            .public_key(key)
            .serial_number(x509.random_serial_number())
            # Valid for ever, so that a node whose clock is wrong is not shut out.
            .not_valid_before(datetime(1970, 1, 1))
            .not_valid_after(datetime(9999, 12, 31))
            .add_extension(extension, critical=True)
            .sign(self._private_key, hashes.SHA256())
            .public_bytes(Encoding.PEM)
        )


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(x509.NameOID.ORGANIZATION_NAME, text)])

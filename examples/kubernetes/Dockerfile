# From the top of the repository: docker build -f examples/kubernetes/Dockerfile -t IMAGE .
# Any image with torch 2.6 or later will do.
ARG BASE=pytorch/pytorch:2.9.1-cuda12.8-cudnn9-runtime

FROM ${BASE} AS etcd
ARG ETCD=v3.6.14
ARG TARGETARCH=amd64
ADD https://github.com/etcd-io/etcd/releases/download/${ETCD}/etcd-${ETCD}-linux-${TARGETARCH}.tar.gz /tmp/etcd.tar.gz
RUN tar --extract --no-same-owner --file /tmp/etcd.tar.gz --directory /tmp --strip-components 1

FROM ${BASE}
COPY --from=etcd /tmp/etcd /usr/local/bin/etcd

COPY pyproject.toml README.md LICENSE /tmp/source/
COPY elastic_agent /tmp/source/elastic_agent
COPY rendezvous /tmp/source/rendezvous
# Newer images use the distribution's own Python, which pip installs into only if it is told to.
RUN PIP_BREAK_SYSTEM_PACKAGES=1 pip install --no-cache-dir "/tmp/source[kubernetes]" && rm -r /tmp/source

COPY examples/train.py /workspace/train.py
WORKDIR /workspace

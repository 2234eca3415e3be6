# From the top of the repository: docker build -f examples/kubernetes/Dockerfile -t IMAGE .
# Any image with torch 2.6 or later will do.
ARG BASE=pytorch/pytorch:2.9.1-cuda12.8-cudnn9-runtime
FROM ${BASE}

# Only jobs without an etcd of their own need this. Older distributions package one before 3.4.
RUN conda install --yes --override-channels -c conda-forge etcd && conda clean --yes --all

COPY pyproject.toml README.md LICENSE /tmp/source/
COPY elastic_agent /tmp/source/elastic_agent
COPY rendezvous /tmp/source/rendezvous
RUN pip install --no-cache-dir "/tmp/source[kubernetes]" && rm -r /tmp/source

COPY examples/train.py /workspace/train.py
WORKDIR /workspace

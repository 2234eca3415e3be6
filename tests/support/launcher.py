"""Drives a launcher from plain tests, with its event loop in another thread."""

import asyncio
import os
import queue
import signal
import sys
import textwrap
import time
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import psutil

from elastic_agent.workers import Assignment
from rendezvous.records.base import Endpoint

PATIENCE = 60
ROOT = Path(__file__).parents[2]
ALONE = Assignment("job", 0, 5, 0, 1, 0, 1, Endpoint(address="127.0.0.1", port=1))

# What every worker script can use. Scripts run in the test's own directory.
PRELUDE = """
import json, os, signal, subprocess, sys, time
LOCAL_RANK = int(os.environ.get("LOCAL_RANK", 0))

def announce(name=None):
    name = name or f"worker{LOCAL_RANK}"
    with open(f"{name}.tmp", "w") as file:
        file.write(str(os.getpid()))
    os.rename(f"{name}.tmp", f"{name}.pid")

def wait_for(path):
    while not os.path.exists(path):
        time.sleep(0.005)

def idle():
    while True:
        time.sleep(0.05)

def child(name, detach=False, setup=lambda: None):
    if (pid := os.fork()) == 0:
        if detach:
            os.setsid()
            if os.fork():
                os._exit(0)
        setup()
        announce(name)
        idle()
    if detach:
        os.waitpid(pid, 0)
    wait_for(f"{name}.pid")
"""


def python(script):
    return [sys.executable, "-u", "-c", PRELUDE + textwrap.dedent(script)]


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.005)
    return result


def announced(name):
    """The process that called `announce(name)`, once it has."""
    path = Path(f"{name}.pid")
    until(path.exists)
    return psutil.Process(int(path.read_text()))


@contextmanager
def standard_streams(stdout, stderr):
    saved = os.dup(1), os.dup(2)
    os.dup2(stdout, 1)
    os.dup2(stderr, 2)
    try:
        yield
    finally:
        for target, fd in enumerate(saved, start=1):
            os.dup2(fd, target)
            os.close(fd)


class Job:
    def __init__(self, loop, launcher, size):
        self.loop = loop
        self.launcher = launcher
        self.size = size
        self.endings = queue.SimpleQueue()
        self.workers = None
        self.running = False

    def start(self, **assignment):
        starting = self.launcher.start(replace(ALONE, **assignment), self.endings.put)
        self.workers = self.submit(starting).result(PATIENCE)
        self.running = True
        return self

    def ending(self):
        return self.endings.get(timeout=PATIENCE)

    def begin_stop(self, number=signal.SIGTERM, grace=float("inf")):
        self.running = False
        return self.submit(self.workers.stop(number, grace))

    def stop(self, number=signal.SIGTERM, grace=float("inf")):
        """Stop it, and return the endings that were not taken yet, by rank."""
        assert self.begin_stop(number, grace).result(PATIENCE)
        return _by_rank(self.endings.get() for _ in range(self.endings.qsize()))

    def run(self, **assignment):
        """Let one round end by itself, and return its endings by rank."""
        self.start(**assignment)
        endings = _by_rank(self.ending() for _ in range(self.size))
        assert self.stop() == []
        return endings

    def call(self, method):
        self.loop.call_soon_threadsafe(getattr(self.workers, method))

    def submit(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop)


def _by_rank(endings):
    return sorted(endings, key=lambda ending: ending.rank)

"""A make-believe working copy of one script, and one wrapper that cannot be kept."""

import asyncio

from elastic_agent.code import Files, FileSet, WorkerNotes


class Disk:
    def __init__(self):
        self.script, self.wrapper = "launched", "launched"
        self.agents = []  # each one's `Code`


class Code:
    def __init__(self, disk, is_reachable=lambda: True):
        self._disk, self.is_reachable, self._offered = disk, is_reachable, {}
        self.notes = WorkerNotes()
        disk.agents.append(self)
        self.port = len(disk.agents) % 65536

    async def read(self, *, also=(), is_launch=False):
        script, wrapper = self._disk.script, self._disk.wrapper
        return Files(
            FileSet(script, {"train.py": script.encode()}),
            FileSet(wrapper, {}, {"run.sh": wrapper}),
        )

    async def unhideable_changes(self, files):
        return [] if files.configuration.digest == self._disk.wrapper else ["run.sh"]

    async def changed_since(self, files, moment):
        return ["train.py"]

    async def show(self, files, *, is_first_round):
        names = " ".join(sorted(files.source.names))
        return {"script": files.source.digest, "wrapper": self._disk.wrapper, "files": names}

    def news(self, written_elsewhere):
        return self.notes

    def offer(self, versions, current, run):
        self._offered = versions

    async def fetch(self, server, run):
        await asyncio.sleep(0.01)
        peer = self._disk.agents[server.port - 1]
        return peer._offered if peer.is_reachable() else {}

    async def keep_for_requeue(self, files):
        pass

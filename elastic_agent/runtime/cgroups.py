"""Finds the cgroups that limit this process, under cgroup v1 and v2."""

from collections.abc import Iterator
from pathlib import Path


def cgroups(controller: str, mount: Path, membership: Path) -> Iterator[tuple[Path, Path, bool]]:
    """Yield the name and folder of this process's cgroup and its ancestors, and whether it is v2.

    Some folders may not exist: a container may see only the root, which is then its own cgroup.
    """
    for line in membership.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            root = mount / controller if controllers else mount
            for group in (Path(path), *Path(path).parents):
                yield group, root / group.relative_to("/"), not controllers

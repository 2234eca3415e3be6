"""Reads a node's place in the network from the variables of Slurm's topology plugins."""

from collections.abc import Mapping


def leaf_of(environ: Mapping[str, str]) -> str:
    """Return the node's leaf switch or block, or "" if Slurm knows of neither.

    An address such as `core.leaf3.gpu17` has the pattern `switch.switch.node`, or else
    `block.node` or just `node`. The node's own name may contain dots.
    """
    levels = environ.get("SLURM_TOPOLOGY_ADDR_PATTERN", "").split(".")
    names = environ.get("SLURM_TOPOLOGY_ADDR", "").split(".", len(levels) - 1)
    if levels[-2:] in (["switch", "node"], ["block", "node"]) and len(names) == len(levels):
        return names[-2]
    return ""

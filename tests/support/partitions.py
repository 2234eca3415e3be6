"""The ways to split a job's nodes. Each node is a letter, and `a` has the embedded etcd."""


def partitions(nodes):
    if not nodes:
        yield []
        return
    for parts in partitions(nodes[1:]):
        yield [nodes[0], *parts]
        for n, part in enumerate(parts):
            yield [*parts[:n], nodes[0] + part, *parts[n + 1 :]]


def must_train(parts, size):
    """The host's part if it has enough agents. Else a majority, if the rest are too few."""
    largest, total = max(map(len, parts)), sum(map(len, parts))
    may_take_over = 2 * largest > total and total - largest < size <= largest
    return may_take_over or any("a" in part and len(part) >= size for part in parts)

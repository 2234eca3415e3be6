import asyncio
import logging
import os
import random

from elastic_agent.policy.model import RestartPolicy
from tests.simulation import clock
from tests.simulation.world import World


def story(nodes, size=2, arriving_every=0.2, idles=False, **policy):
    """The test gets a world in which the first round runs."""

    def decorate(test):
        async def main():
            world = World(
                random.Random(0), size, RestartPolicy(**policy), idles_when_excluded=idles
            )
            for node in nodes:
                world.start(node)
                await asyncio.sleep(arriving_every)
            await asyncio.sleep(1)
            await test(world)
            assert world.broken == []

        def run():
            random.seed(0)  # for the moments at which the probes are read
            clock.run(main())

        return run

    return decorate


def broken_promises_by_seed(story_for, orders, caplog):
    """Run `orders` seeded stories, or with SEED=n that one with its log. Keep each first breach."""

    def broken_promises(seed):
        random.seed(seed)
        return clock.run(story_for(seed).run())

    seeds = [int(os.environ["SEED"])] if "SEED" in os.environ else range(orders)
    caplog.set_level(logging.INFO if "SEED" in os.environ else logging.CRITICAL)
    return {seed: promises[0] for seed in seeds if (promises := broken_promises(seed))}

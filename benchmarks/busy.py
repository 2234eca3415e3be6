"""A small DDP model that steps without a pause, in turn number PLACE of every TURNS."""

import sys
import time

import torch
from step import note

TURN = 0.037  # out of step with anything that an agent does by the clock
MARGIN = 0.006  # for the last step of a turn to end

place, turns = map(int, sys.argv[1:])
torch.distributed.init_process_group("gloo")
net = torch.nn.Sequential(*(torch.nn.Linear(128, 128) for _ in range(4)))
optimizer = torch.optim.SGD(net.parameters(), lr=0)
model, batch = torch.nn.parallel.DistributedDataParallel(net), torch.randn(128, 128)
note("began")
while True:
    time.sleep((place * TURN - time.monotonic()) % (turns * TURN))
    began, steps = time.monotonic(), 0
    while time.monotonic() - began < TURN - MARGIN:
        model(batch).square().mean().backward()
        optimizer.step()
        steps += 1
    note("turn", seconds=(time.monotonic() - began) / steps)

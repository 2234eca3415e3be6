"""What the resume check sees of a step and makes of it, in one process and with no agent."""

import copy
import io
import itertools
import json
import math
import os
import random

import numpy
import pytest
import torch
from torch import nn
from torch.nn.modules import module as torch_modules

from elastic_agent.runtime.snapshots.fingerprints import Fingerprints
from elastic_agent.runtime.state import generators, optimizer_steps
from elastic_agent.runtime.state.resume_check.comparison import compare
from elastic_agent.runtime.state.resume_check.hidden_state import HiddenState
from elastic_agent.runtime.state.resume_check.module_calls import HookBudget, ModuleCalls
from elastic_agent.runtime.state.resume_check.observation import Observation
from elastic_agent.runtime.state.sampling import sample

SCHEDULERS = torch.optim.lr_scheduler


@pytest.fixture
def calls():
    torch.compiler.reset()
    made = ModuleCalls()
    yield made
    made.stop()
    assert not torch_modules._global_forward_pre_hooks


class Script:
    def __init__(self, optimizer=torch.optim.AdamW, schedule=None):
        self.net = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Dropout(0.1))
        self.optimizer = optimizer(self.net.parameters())
        self.schedule = schedule and schedule(self.optimizer)
        self.data = torch.Generator()
        self.before_step = lambda: None

    def step(self):
        self.before_step()
        self.net(torch.rand(32, 64, generator=self.data)).sum().backward()
        self.optimizer.step()
        if self.schedule:
            self.schedule.step()


def hidden_state(script, given):
    return HiddenState({name: getattr(script, name) for name in given})


def fingerprint(calls, script, hidden, *, is_repeated, next_step=4, is_cut_short=False):
    start = {"hardware": "CPU", "next_step": 4, "counters": hidden.counters(since_restore=False)}
    start["has_gradients"] = hidden.is_accumulating_gradients()
    start |= {"calls": [], "after_first_call": None, "at_commit": None}
    observation = Observation(start, hidden, modules=1, gpu=-1)
    optimizer_steps.forget_first_steps()
    calls.watch(observation.on_call)
    script.step()
    calls.stop()
    observation.end(next_step, hidden.counters(since_restore=True) if is_repeated else None)
    grown = [json.loads(json.dumps(one)) for one in observation.fingerprints()]
    return grown[0 if is_cut_short else -1]


def resume(calls, forgotten="", change=lambda script: None, is_cut_short=False, **options):
    """Compare the fourth step of a script with that of another, which is restored from it."""
    next_step = options.pop("next_step", 4)
    old = Script(**options)
    given = [n for n in ("net", "optimizer", "schedule") if n != forgotten and getattr(old, n)]
    hidden = hidden_state(old, given)
    for _ in range(3):
        old.step()
        hidden.note_commit()
    saved = copy.deepcopy({name: getattr(old, name).state_dict() for name in given})
    data, states = old.data.get_state(), generators.get_states()
    first = fingerprint(calls, old, hidden, is_repeated=False, is_cut_short=is_cut_short)
    new = Script(**options)
    for name, state in saved.items():
        getattr(new, name).load_state_dict(state)
    if forgotten != "data":
        new.data.set_state(data)
    generators.set_states(states)
    change(new)
    hidden = hidden_state(new, given)
    return compare(first, fingerprint(calls, new, hidden, is_repeated=True, next_step=next_step))


def evaluate(script):
    with torch.no_grad():
        script.net.eval()(torch.ones(1, 64))
    script.net.train()


def scale_outputs(factor):
    return lambda script: script.net[0].register_forward_hook(lambda _, __, output: output * factor)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"schedule": lambda optimizer: SCHEDULERS.StepLR(optimizer, 2)},
        {"forgotten": "schedule", "schedule": lambda o: SCHEDULERS.ExponentialLR(o, 0.9)},
        {"forgotten": "optimizer", "optimizer": torch.optim.SGD},
        {"change": lambda script: vars(script).update(before_step=lambda: evaluate(script))},
        {"change": scale_outputs(1 + 1e-5)},
    ],
    ids=["plain", "scheduled", "needless schedule", "no state", "evaluation", "last bits"],
)
def test_an_exact_resume_shows_no_difference(calls, options):
    found = resume(calls, **options)
    assert found.has_compared_calls and not found.differences


@pytest.mark.parametrize("is_cut_short", [False, True], ids=["whole step", "only its forward"])
@pytest.mark.parametrize(
    ("options", "difference", "remedy"),
    [
        ({"forgotten": "data"}, "the inputs of Sequential differ", "the data loader"),
        (
            {"forgotten": "schedule", "schedule": lambda o: SCHEDULERS.StepLR(o, 1000)},
            "the scheduler of optimizer has gone back to step 1",
            "the scheduler",
        ),
        ({"forgotten": "optimizer"}, "the AdamW with 2 parameters has gone back", "the AdamW"),
        (
            {"forgotten": "optimizer", "optimizer": lambda p: torch.optim.SGD(p, momentum=0.9)},
            "the SGD with 2 parameters has gone back to step 0",
            "the SGD",
        ),
        (
            {"change": lambda script: script.optimizer.param_groups[0].update(lr=0.5)},
            "lr of optimizer is 0.5 and was 0.001",
            "the scheduler",
        ),
        ({"change": lambda _: random.random()}, "Python's random generator", "drawn"),
        ({"change": lambda _: numpy.random.rand()}, "NumPy's random generator", "drawn"),
        ({"change": lambda _: torch.rand(1)}, "torch's random generator", "drawn"),
    ],
)
def test_hidden_state_is_named_and_is_not_taken_for_other_code(
    calls, options, difference, remedy, is_cut_short
):
    found = resume(calls, is_cut_short=is_cut_short, **options)
    assert difference in found.differences[0] and remedy in found.remedies[0]
    assert not found.has_other_outputs


@pytest.mark.parametrize("options", [{"forgotten": "net"}, {"change": scale_outputs(1.01)}])
def test_other_weights_or_code_give_other_outputs(calls, options):
    assert resume(calls, **options).has_other_outputs


@pytest.mark.parametrize(("batches_a_step", "is_lost"), [(2, True), (3, False)])
def test_gradients_of_an_unfinished_accumulation_are_missed(calls, batches_a_step, is_lost):
    def accumulating(parameters):
        optimizer, batches = torch.optim.SGD(parameters), itertools.count(1)
        step = optimizer.step
        optimizer.step = lambda: next(batches) % batches_a_step or step()
        return optimizer

    lost = ["the gradients that were being accumulated are lost"] if is_lost else []
    assert resume(calls, optimizer=accumulating).differences == lost


def test_a_layer_that_is_frozen_again_is_named(calls):
    found = resume(calls, change=lambda script: script.net[0].bias.requires_grad_(False))
    assert found.differences == ["net trains 1 of its parameters and trained 2"]


def test_nothing_is_compared_if_a_step_is_skipped(calls):
    found = resume(calls, "data", next_step=5)
    assert not (found.has_compared_calls or found.differences)


@pytest.mark.parametrize(
    "tensor",
    [
        torch.zeros(100, 1000),
        torch.zeros(64, 3, 32, 32).to(memory_format=torch.channels_last),
        torch.zeros(2, 2).expand(10**4, 10**4, 2, 2),
    ],
)
def test_a_sample_is_a_small_view(tensor):
    values = sample(tensor, 512)
    assert 128 < values.numel() <= 512 and values.data_ptr() == tensor.data_ptr()


def test_a_watched_module_can_be_copied_saved_scripted_and_traced(calls):
    net, seen = nn.Sequential(nn.Linear(2, 2)), []
    calls.watch(lambda *call: seen.append(call))
    torch.save(copy.deepcopy(net), file := io.BytesIO())
    assert b"elastic_agent" not in file.getvalue()
    torch.func.vmap(net)(torch.ones(3, 2))
    assert not (seen or net._forward_hooks)


def per_block(net, **options):
    for block in net:
        block.compile(**options)
    return net


def in_place(net, **options):
    net.compile(**options)
    return net


class Block(nn.Linear):
    def forward(self, batch):
        return super().forward(batch).relu()


class Net(nn.Sequential):
    def forward(self, batch):
        return super().forward(batch) + 1


@pytest.mark.filterwarnings("error:Using `torch.compile")
@pytest.mark.parametrize(
    ("compiled", "is_seen"),
    [
        (torch.compile, True),
        (per_block, True),
        (in_place, False),
        (lambda net, **options: torch.compile(lambda batch: net(batch), **options), False),
    ],
    ids=["wrapped", "per block", "in place", "in a function"],
)
@pytest.mark.parametrize("first_watched", [0, 1])
def test_compiled_code_has_no_break_and_is_never_compiled_again(compiled, is_seen, first_watched):
    torch.compiler.reset()
    calls, graphs, seen = ModuleCalls(), [], []
    optimizer_steps.mark()

    def backend(graph, _):
        graphs.append(graph)
        return graph.forward

    net = Net(Block(2, 2))
    model, optimizer = (
        compiled(net, backend=backend, fullgraph=True),
        torch.optim.SGD(net.parameters()),
    )
    optimizer_step = (
        torch.compile(optimizer.step, backend=backend) if not is_seen else optimizer.step
    )
    for step in range(6):
        if step % 2 == first_watched:
            calls.watch(lambda *call: seen.append(call))
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            model(torch.ones(2)).sum().backward()
            optimizer_step()
        calls.stop()
    assert len(graphs) == 1 + (not is_seen)
    assert len(seen) == (3 if is_seen else 0)


def test_no_call_is_watched_if_code_was_compiled_unseen(calls):
    """That is before the check was set up, or after a reset has dropped its callback."""
    torch.compiler.reset()
    net, seen = Net(Block(2, 2)), []
    torch.compile(net, backend="eager")(torch.ones(2))
    for watcher in (calls, ModuleCalls()):
        watcher.watch(lambda *call: seen.append(call))
        net(torch.ones(2))
    assert not seen


@pytest.mark.parametrize("seconds_a_step", [0.01, 0.1, 1.0])
def test_the_hooks_keep_to_their_budget_with_a_snapshot_at_every_step(seconds_a_step):
    now, cost, observed = 0.0, 0.0004, 0
    budget = HookBudget(lambda: now)
    for step in range(10064):
        now += seconds_a_step
        if budget.allows_observation():
            budget.note_observation(cost)
            observed += step >= 64
    share = observed * cost / (10000 * seconds_a_step)
    assert 0.0003 < share < 0.001
    assert math.isclose(observed, 10000) == (seconds_a_step == 1)


def test_fingerprints_of_snapshots_in_memory_outlast_newer_ones():
    kept = Fingerprints(fd := os.memfd_create("test"), ranks_in_a_seat=2)
    for version in "abccd":
        kept.keep("run", 2, version, [version], is_copy=False, in_memory={"a"})
        kept.keep("run", 0, version, "copy", is_copy=True)
    assert [kept.find("run", 2, version) for version in "abcd"] == [["a"], None, ["c"], ["d"]]
    assert (kept.find("run", 0, "b"), kept.find("another", 2, "c")) == ("copy", None)
    os.close(fd)

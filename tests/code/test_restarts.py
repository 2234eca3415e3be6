"""Real agents and workers, whose files are edited while they run."""

import json
import os
import shutil
import signal

import pytest

from elastic_agent.code import transfer
from rendezvous.job_key import JobKey
from rendezvous.records.base import Endpoint
from tests.support.cluster import PUPPET, until
from tests.support.etcd import stored
from tests.support.observed import events, history
from tests.support.training import COUNTER, checkpoints

SCRIPT = """\
import importlib, inspect, json, multiprocessing, os, sys
import helper, package.part
sys.path.append("elsewhere")
found_late = importlib.import_module("dyn" + "amic")
WORD = "launched"

def words():
    return [WORD, helper.WORD, package.part.WORD, found_late.WORD]

def lazily():
    import lazy
    return lazy.WORD

if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        seen = [*words(), *pool.apply(words), json.load(open(sys.argv[1]))]
    seen += inspect.getsource(helper).split('"')[1:2]
    facts = [__file__, helper.__file__, package.part.__file__, sys.path[0], sys.argv, __spec__]
    exec(open(PUPPET).read())
"""
MODULES = ("helper.py", "lazy.py", "package/part.py", "elsewhere/dynamic.py")


def noted(cluster, what, round_):
    def of_round():
        return [entry for entry in cluster.journal(what) if entry.round == round_]

    until(lambda: len(of_round()) == cluster.size)
    return of_round()


def test_survivors_and_a_spare_that_starts_after_an_edit_run_what_was_launched(cluster):
    def write_all(word):
        for name in MODULES:
            (cluster.folder / name).parent.mkdir(exist_ok=True)
            cluster.write(name, f'WORD = "{word}"')
        cluster.write("package/__init__.py", ""), cluster.write("run.json", f'"{word}"')
        cluster.write(
            "train.py", SCRIPT.replace("PUPPET", repr(str(PUPPET))).replace("launched", word)
        )

    write_all("launched")
    cluster.opening("note('seen', seen=seen + ([lazily()] if ROUND > 1 else []), facts=facts)")
    cluster.script = ["train.py", "run.json"]
    a, _ = cluster.start_in_order("a", "b")
    first = noted(cluster, "seen", 1)

    write_all("edited")
    shutil.rmtree(cluster.folder / "package")
    cluster.start_in_order("spare")
    until(
        lambda: (
            b'"versions":[1]'
            in b"".join(
                e.value
                for k, e in stored(cluster).items()
                if k.startswith("members/") and b'"node":"spare"' in e.value
            )
        )
    )
    cluster.on("b").kill_node()
    second = noted(cluster, "seen", 2)
    assert cluster.nodes(2) == ["a", "spare"]
    assert [entry.seen for entry in second] == [["launched"] * 11] * 2
    assert [entry.facts for entry in second] == [first[0].facts] * 2
    a.says("train.py.* has been edited.* `resilient restart`")
    assert not any(b"WORD" in entry.value for entry in stored(cluster).values())

    cluster.order(cluster.round(2)[0], "1 / 0")
    a.says(r'Traceback .*\n  File ".*train.py", line 19, in <module>\n +exec\(open')
    job = json.loads(stored(cluster)["job"].value)
    server = Endpoint(**job["code"]["current"]["origins"][0]["server"])
    with pytest.raises(ConnectionError):
        transfer.fetch(server, JobKey(), job["run"])


def test_files_that_the_job_writes_are_never_put_back(cluster):
    cluster.write("progress.json", "0"), cluster.write("made.py", "ROUND = 0")
    top = """
import json, pathlib, time
round_ = int(os.environ["TORCHELASTIC_RESTART_COUNT"]) + 1
if os.environ["RANK"] == "0":
    pathlib.Path("draft").write_text(str(json.load(open(sys.argv[1])) + 1))
    os.replace("draft", sys.argv[1])
    open("made.py", "w").write(f"ROUND = {round_}" + "\\n" * round_)
    open(f"written-{round_}", "w")
while not os.path.exists(f"written-{round_}"):
    time.sleep(0.01)
import made
"""
    cluster.script = [cluster.puppet_after(top), "progress.json"]
    cluster.opening("note('seen', values=[json.load(open(sys.argv[1])), made.ROUND])")
    cluster.start_in_order("a", "b")
    for round_ in (1, 2, 3):
        assert [entry.values for entry in noted(cluster, "seen", round_)] == [[round_] * 2] * 2
        os.kill(cluster.round(round_)[0].pid, signal.SIGKILL)
    assert "has been edited" not in cluster.on("b").output


def test_a_configuration_that_differs_between_the_nodes_stays_each_nodes_own(cluster):
    cluster.opening("note('seen', text=open(sys.argv[1]).read())")
    cluster.policy(placement={"reuse_after": 0})
    for node in "abc":
        cluster.write(f"{node}.yaml", node)
        cluster.script = [PUPPET, f"{node}.yaml"]
        cluster.start_in_order(node)
    noted(cluster, "seen", 1)
    cluster.write("a.yaml", "edited")
    cluster.on("b").kill_node()
    assert sorted(entry.text for entry in noted(cluster, "seen", 2)) == ["a", "c"]


def test_an_edited_wrapper_has_the_state_saved_and_the_job_wait(training, cluster):
    text = f"#!/bin/sh\nexec python {COUNTER} --checkpoint-dir ckpt --save-every 99999\n"
    cluster.write("run.sh", text).chmod(0o755)
    cluster.flags = ["--no-python"]
    training.start(script="./run.sh", seats=1)
    training.until_complete()
    cluster.write("run.sh", "#!/bin/sh\nexit 0\n").chmod(0o755)
    os.kill(training.ranks[0].pid, signal.SIGKILL)
    cluster.on("node0").says(
        "run.sh has changed on node0.* Put it back, or run `resilient restart`"
    )
    [saved] = until(lambda: checkpoints(cluster.folder / "ckpt"))
    assert "code_changed" in [event["type"] for event in events(cluster)]

    cluster.write("run.sh", text).chmod(0o755)
    assert training.restarts() == saved
    cluster.finish()


TRAINING = """\
import time, torch, elastic_agent
from journal import note

def train(state):
    net, seen = torch.nn.Linear(1, 1), {{"words": []}}
    optimizer = torch.optim.SGD(net.parameters(), {rate})
    step = first = state.restore(optimizer=optimizer, seen=seen)
    note("entered", step=step, words=seen["words"], rate=optimizer.param_groups[0]["lr"])
    while True:
        seen["words"] = sorted({{*seen["words"], "{word}"}})
        assert step < first + {lasts}, "the new code is broken"
        state.commit(step := step + 1)
        note("committed", step=step, since=step - first)
        time.sleep(0.02)

elastic_agent.recoverable(checkpoint_dir="ckpt", save_every=2, keep=1, {options})(train)()
"""


def test_an_update_resumes_from_memory_and_one_that_fails_is_undone(training, cluster):
    def write(word, rate=1.0, lasts=10**9, options=""):
        cluster.write(
            "train.py", TRAINING.format(word=word, rate=rate, lasts=lasts, options=options)
        )

    def restored():
        return [(entry.words, entry.rate) for entry in cluster.journal("entered")][-1]

    cluster.env["PYTHONPATH"] = str(COUNTER.parent)
    write("first")
    training.start(script="train.py", seats=1)
    training.until_warm()

    write("broken", lasts=4)
    code, output = cluster.resilient("restart", "--wait")
    assert code == 1 and "Traceback" in output and "the new code is broken" in output
    assert training.restarts(skipping=1) == cluster.journal("entered")[1].step
    assert restored() == (["first"], 1.0)

    write("slower", rate=0.5)
    code, output = cluster.resilient("restart", "--wait")
    assert code == 1 and "lr was 1.0 and is now 0.5" in output
    training.restarts(skipping=1)

    write("slower", rate=0.5, options="hyperparameters='new'")
    assert cluster.resilient("restart", "--wait")[0] == 0
    assert restored() == (["first"], 0.5)
    status, rounds = cluster.status(), history(cluster)["rounds"]
    assert (status["budget_used"], status["warnings"]) == (0, [])
    assert rounds[-1]["restored_from"] == "memory"

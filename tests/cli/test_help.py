"""`--help`, of the agent and of each command."""

import inspect
import re

import pytest
import torch
from torch.distributed import run as torchrun

from elastic_agent import hook
from elastic_agent.cli.main import COMMANDS, command_parser, main
from elastic_agent.launch import flags

UNKNOWN_FLAGS = "Other flags of this torch release"
is_torch_newer = tuple(map(int, torch.__version__.split(".")[:2])) > (2, 16)


@pytest.fixture
def output_of(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setenv("NO_COLOR", "1")

    def output_of(function, *args, code=0):
        with pytest.raises(SystemExit) as stop:
            function(*args)
        assert stop.value.code == code
        return "".join(capsys.readouterr())

    return output_of


def flags_in(help_text):
    return set(re.findall(r"(?m)^  (?:-\w, )?(--[\w-]+)", help_text))


def test_the_agents_help_offers_no_range_of_nodes(output_of):
    text = " ".join(output_of(flags.parse, torchrun.get_args_parser(), ["--help"]).split())
    assert "Size of the job: --nnodes N " in text
    assert "a range such as `2:4` is refused" in text
    assert "minimum_nodes" not in text


def test_the_agents_help_has_exactly_the_flags_that_are_accepted(output_of):
    stock = torchrun.get_args_parser()
    text = output_of(flags.parse, stock, ["--nnodes", "2", "-h"])
    accepted = {name for name in stock._option_string_actions if re.fullmatch("--[^_]+", name)}
    own = {"--agent", "--restart-policy", "--node-name", "--failure-domain", "--snapshot-interface"}
    assert flags_in(text) == accepted | own
    assert is_torch_newer or UNKNOWN_FLAGS not in text


def test_a_flag_that_a_newer_torch_adds_is_accepted_and_keeps_torchs_description(output_of):
    stock = torchrun.get_args_parser()
    stock.add_argument("--new_knob", default=7, type=int, help="100%% new, %(default)s by default")
    stock.add_argument("--new-switch", action="store_true")
    args = flags.parse(stock, ["--new_knob", "8", "--new-switch", "train.py"])
    assert (args.new_knob, args.new_switch) == (8, True)
    unknown = output_of(flags.parse, stock, ["--help"]).partition(UNKNOWN_FLAGS)[2]
    assert flags_in(unknown) >= {"--new_knob", "--new-switch"}
    assert "100% new, 7 by default" in unknown


def test_torchrun_shows_the_agents_help_only_with_the_agent(output_of, monkeypatch):
    # The hook does this by itself only if torchrun is the first to import torch's rendezvous.
    monkeypatch.setattr(torchrun, "ArgumentParser", hook.ArgumentParser)
    torchrun_main = inspect.unwrap(torchrun.main)  # `@record` would swallow the exit.
    monkeypatch.delenv("PET_AGENT", raising=False)
    assert "--restart-policy" in output_of(torchrun_main, ["--agent", "resilient", "--help"])
    assert "--restart-policy" in output_of(torchrun_main, ["--help", "--agent=resilient"])
    assert "minimum_nodes" in output_of(torchrun_main, ["--help"])
    monkeypatch.setenv("PET_AGENT", "resilient")
    assert "--restart-policy" in output_of(torchrun_main, ["--help"])


def test_a_mistake_in_the_agents_flags_is_not_buried_under_a_long_usage(output_of):
    stock = torchrun.get_args_parser()
    usage, error = output_of(flags.parse, stock, ["--max-restarts", "x", "a"], code=2).splitlines()
    assert usage.endswith("[FLAG ...] SCRIPT [ARGUMENT ...]")
    assert "invalid int value: 'x'" in error


def test_the_top_level_help_lists_every_command(output_of):
    listed = re.findall(r"(?m)^    ([a-z-]+)(?:  |$)", output_of(main, ["--help"]))
    assert listed == ["run", *COMMANDS]


@pytest.mark.parametrize("words", [[], ["staus"], ["--json", "status"], ["--", "status"]])
def test_a_line_that_begins_with_no_command_is_a_usage_error(output_of, words):
    assert "resilient: error:" in output_of(main, words, code=2)


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_describes_itself_and_each_argument(output_of, name):
    parser = command_parser(name)
    assert parser.description
    assert all(action.help for action in parser._actions)
    text = output_of(main, [name, "--help"])
    assert not re.search(r"(?m)\w-$", text), "a line ends inside a hyphenated word"

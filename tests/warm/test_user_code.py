"""Which of the user's statements a later import could see, and which attributes they patch."""

import math

import pytest

from elastic_agent.boot._resilient_warm.user_code import SourceFile
from tests.support.cluster import ROOT

IMPORTS = "import os, sys, logging, torch, lib, torch.nn.functional as F; from torch import nn\n"
HARMLESS = [
    '"""A docstring."""',
    "try:\n  import apex\nexcept ImportError:\n  apex = None",
    "from typing import TYPE_CHECKING\nif TYPE_CHECKING:\n  import pandas",
    "SIZE, NAME = 2 * 8, os.path.join('a', 'b')\nlog: object = logging.getLogger(__name__)",
    "from pathlib import Path\nROOT = Path(__file__).resolve().parent\nsys.path.append(str(ROOT))",
    "os.environ['A'] = '1'\nos.environ.setdefault('B', '2')\ndel os.environ['C']",
    "@torch.no_grad()\ndef evaluate(net, size=int('3')):\n  F.relu = patch()",
    "class Net(nn.Module):\n  @property\n  def size(self): ...\n  @size.setter\n  def size(s): ...",
    "from .base import Base\nfrom own import Other\nclass Net(Base, Other): pass",
    "if __name__ == '__main__':\n  main()",
]
VISIBLE = [
    "F.mse_loss = F.l1_loss",
    "F.scale += 1",
    "del F.relu",
    "setattr(F, 'relu', None)",
    "sys.modules['apex'] = None",
    "lib.REGISTRY['mine'] = 1",
    "lib.configure()",
    "SEED = torch.manual_seed(0)",
    "logging.basicConfig()",
    "os.chdir('/')",
    "@lib.register\ndef mine(): ...",
    "def mine(size=lib.configure()): ...",
    "class Mine(lib.Plugin): pass",
    "class Mine(metaclass=lib.Meta): pass",
    "class Mine: SIZE = lib.configure()",
    "if os.environ['RANK'] == '0': import wandb",
    "with lib.patched(): import other",
    "for name in NAMES: pass",
    "print(1)\ndef print(text): lib.configure()",
]


def source(tmp_path, text):
    (path := tmp_path / "module.py").write_text(IMPORTS + text)
    return SourceFile(path.read_bytes())


@pytest.mark.parametrize("text", HARMLESS)
def test_a_harmless_statement(tmp_path, text):
    assert source(tmp_path, text).first_effect(is_main=False, own_packages={"own"}) == math.inf


@pytest.mark.parametrize("text", VISIBLE)
def test_a_statement_that_an_import_could_see(tmp_path, text):
    assert source(tmp_path, text).first_effect(is_main=False, own_packages={"own"}) == 2


def test_the_main_block_of_a_script_is_read_statement_by_statement(tmp_path):
    script = source(tmp_path, 'if __name__ == "__main__":\n  import wandb\n  main()')
    assert script.first_effect(is_main=True, own_packages=()) == 4


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/[rtw]*.py")), ids=lambda p: p.name)
def test_every_example_has_all_its_imports_at_the_top(path):
    lines = path.read_text().splitlines()
    last = max(n for n, line in enumerate(lines, 1) if line.startswith(("import ", "from ")))
    assert SourceFile(path.read_bytes()).first_effect(is_main=True, own_packages=()) > last


@pytest.mark.parametrize(
    ("text", "patch"),
    [
        ("def shim():\n  F.relu = None", ("torch.nn.functional", "relu")),
        ("nn.Linear, x = None, 1", ("torch.nn", "Linear")),
        ("setattr(torch.cuda, 'Event', None)", ("torch.cuda", "Event")),
        ("setattr(torch.cuda, name, None)", ("torch.cuda", "*")),
        ("from unittest import mock\nmock.patch('torch.cuda.Event')", ("torch.cuda", "Event")),
        ("from unittest.mock import patch\npatch.object(nn, 'Linear')", ("torch.nn", "Linear")),
    ],
)
def test_a_patch_is_found(tmp_path, text, patch):
    assert source(tmp_path, text).patches() == {patch}

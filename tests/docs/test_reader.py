"""The tests that follow the manual fail when a page is wrong."""

import pytest

from tests.support.manual import first_missing_line
from tests.support.reader import Reader

SHOWN = "12:00:01 round 2 lost 0.4 s at step 120\n...\nweights: 3f9c01aa (ok ...)\n"


@pytest.mark.parametrize(
    ("output", "missing"),
    [
        ("09:30:59 round 2 lost 1 min 3 s at step 7\nnoise\nweights: abcdef (ok then)", None),
        ("09:30:59 round 3 lost 0.4 s at step 120\nweights: abcdef (ok then)", "12:00:01"),
        ("weights: abcdef (ok then)\n09:30:59 round 2 lost 2 s at step 7", "weights"),
    ],
)
def test_only_times_hashes_and_large_numbers_may_differ_from_the_page(output, missing):
    line = first_missing_line(SHOWN, output)
    assert line is None if missing is None else line.startswith(missing)


@pytest.mark.parametrize(
    ("blocks", "complaint"),
    [
        ("```bash\nfalse\ntrue\n```", "this command has failed"),
        ("```console\n$ echo one\ntwo\n```", "shows 'two'"),
        ("```bash\ntrue\n```\n# Next\n```bash\ntrue\n```", "have not been run"),
    ],
)
def test_a_wrong_page_fails(cluster, blocks, complaint):
    page = cluster.write("page.md", f"# Start\n{blocks}\n")
    with pytest.raises(AssertionError, match=complaint), Reader(cluster, page) as reader:
        reader.follow("Start")


def test_files_and_variables_outlast_their_block(cluster):
    blocks = '```yaml title="a.yaml"\nHOST\n```\n```bash\nname=a\n```\n```bash\ncat $name.yaml\n```'
    page = cluster.write("page.md", f"# Start\n{blocks}\n")
    with Reader(cluster, page, replace={"HOST": "here"}) as reader:
        assert reader.follow("Start") == "here\n"

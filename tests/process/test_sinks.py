import os

from elastic_agent.process.sinks import Sink


def test_output_that_is_dropped_for_a_stalled_reader_leaves_a_note_in_its_place():
    outlet, inlet = os.pipe()
    sink = Sink(inlet, "a pipe")
    for _ in range(20):
        sink.write(b"x" * (1 << 20))
    sink.close()
    with open(outlet, "rb") as reader:
        output = reader.read()
    assert output.count(b"output is missing here") == 1
    assert 16 << 20 <= output.count(b"x") < 20 << 20

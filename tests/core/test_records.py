import pytest

from rendezvous.records.faults import Stop


def test_replace_changes_only_the_fields_that_it_is_given():
    assert Stop(signal=9).replace(planned=True) == Stop(signal=9, planned=True)


def test_replace_refuses_a_field_that_does_not_exist():
    with pytest.raises(TypeError, match="Stop has no field 'planed'"):
        Stop().replace(planed=True)

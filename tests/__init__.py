import pytest

pytest.register_assert_rewrite("tests.cluster", "tests.recovery.training")

import pytest

pytest.register_assert_rewrite("tests.sandbox.providers.suite")

import pytest

from berth.client.connection import Connection
from berth.errors import InputError


@pytest.mark.parametrize(
    ("url", "options", "expected"),
    [
        (None, {}, "http://127.0.0.1:8000"),
        (None, {"host": "0.0.0.0", "port": "6001-6008"}, "http://127.0.0.1:6001"),
        (None, {"host": "::"}, "http://[::1]:8000"),
        ("localhost:9000/v1/", {"port": "1"}, "http://localhost:9000"),
    ],
)
def test_url_comes_from_the_options(url, options, expected):
    assert Connection.from_options(url, **options).url == expected


def test_url_with_another_scheme_is_refused():
    with pytest.raises(InputError):
        Connection.from_options("ftp://localhost")


def test_admin_key_variable_is_used_only_by_commands_that_take_it(monkeypatch):
    monkeypatch.setenv("BERTH_API_KEY", "first\nsecond")
    monkeypatch.setenv("BERTH_ADMIN_KEY", "admin")
    assert Connection.from_options(None, api_key=None).api_key == "first"
    assert Connection.from_options(None, api_key=None, admin_key=None).api_key == "admin"

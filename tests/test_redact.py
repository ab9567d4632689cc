import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from autopilot.errors import ConfigError
from autopilot.redact import redact


@pytest.mark.parametrize(
    ("text", "safe"),
    [
        ("https://u:SECRET@h/x", "https://h/x"),
        ("https://SECRET@h/x@y", "https://h/x@y"),
        ("https:/u:SECRET@h/x does not exist", "https:/h/x does not exist"),
        ("mysql://u:123/SECRET@127.0.0.1/db", "mysql://127.0.0.1/db"),
        ("mysql://u:p@ss/SECRET?#@h/db", "mysql://h/db"),
        ("mysql://u:SECRET/@h/db", "mysql://h/db"),
        ("redis://:SECRET@h,redis://u:SECRET@g", "redis://h,redis://g"),
        ("https://h/cb#access_token=SECRET&state=1", "https://h/cb#access_token=***&state=1"),
        ("s3://b/k?X-Amz-Signature=SECRET&a=1", "s3://b/k?X-Amz-Signature=***&a=1"),
        ("https://h?next=/a?code=SECRET", "https://h?next=/a?code=***"),
        ("https://h?to=https%3A%2F%2Fu%3ASECRET%40g", "https://h?to=***"),
        ("mssql://h?odbc_connect=UID%3Du%3BPWD%3DSECRET", "mssql://h?odbc_connect=***"),
        ("mssql://h?odbc_connect=PWD%3DSECRET", "mssql://h?odbc_connect=***"),
        ("Server=h;PWD={a;SECRET};UID=u", "Server=h;PWD=***;UID=u"),
    ],
)
def test_secrets_go(text, safe):
    assert redact(text) == safe == redact(safe)


@pytest.mark.parametrize(
    "text",
    [
        "http://127.0.0.1:5000/a@b?name=a%20b",
        "http://mlflow.example.invalid:5000/@team/x",
        "hf://datasets/name@main",
        "sqlite:////data/a:b@c/mlflow.db",
        "C:/Users/a@b, acc@1=0.5 and tokens=4096",
    ],
)
def test_what_is_no_secret_stays(text):
    assert redact(text) == text


@given(st.text("ab1:@/?#%=&", max_size=8), st.text("ab1@?#%=&", max_size=8))
def test_no_password_survives(before, after):
    if "://" not in f":{before}":
        assert "SECRET" not in redact(f"see postgresql://user:{before}SECRET{after}@host/db now")


@pytest.mark.parametrize(
    "unit", ["token", "://", "://a:", "ab:/", "?a", "?a=", ";pwd={", "?a=%25", "@", "://[", "://1."]
)
def test_long_hostile_text_are_redacted(unit):
    """At this size a quadratic pattern takes many minutes, so it would hang the suite."""
    text = "?" + unit * (600_000 // len(unit)) + " x= https://u:SECRET@h"
    assert redact(text).endswith(" https://h")


def test_errors_quote_their_input_as_text_and_without_secrets():
    error = ConfigError("bad \x1b[2J https://u:SECRET@h\nsecond line")
    assert str(pickle.loads(pickle.dumps(error))) == "bad \\x1b[2J https://h\nsecond line"

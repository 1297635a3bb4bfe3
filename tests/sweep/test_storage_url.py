"""The password in the URL of an Optuna storage is recognized in every form."""

import pytest

from hybrid_search.sweep.storage_url import find_passwords


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://user:hunter2@db/x",
        "postgresql://user:a/b@hunter2@db:5432/x",
        "postgresql://user@db/x?password=hunter2",
        "postgresql://user@db/x?sslmode=require&sslpassword=hunter2",
        "mysql://user@db/x?passwd=hunter2",
        "mssql+pyodbc:///?odbc_connect=UID%3Duser%3BPWD%3Dhunter2",
        "postgresql://user:hunter2@${oc.env:HOST}/x",
        "postgresql://${oc.env:USER}:hunter2@db/x",
        "postgresql://user:${oc.env:PW,hunter2}@db/x",
        "${oc.env:URL,postgresql://user:hunter2@db/x}",
    ],
)
def test_written_password_is_found(url):
    assert any("hunter2" in password for password in find_passwords(url))


@pytest.mark.parametrize(
    "url",
    [
        "sqlite:///trials.db",
        "sqlite:///${hydra.sweep.dir}/trials.db",
        "postgresql://user@db:5432/x?sslmode=require",
        "postgresql://${oc.env:USER}:${oc.env:PW}@db/x",
        "postgresql://user@db/x?password=${oc.env:PW}",
        "${oc.env:URL}",
    ],
)
def test_url_without_a_written_password_can_be_stored(url):
    assert not find_passwords(url)

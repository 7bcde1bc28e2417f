"""One empty playground on free ports, and a new Flight SQL connection for each test."""

import os
import subprocess
import time
from collections.abc import Iterator
from http.client import HTTPConnection

import pytest
from adbc_driver_flightsql import dbapi

ANY_PORT = "127.0.0.1:0"
PATIENCE_SECONDS = 120


def wait_until_ready(url: str) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while True:
        connection = HTTPConnection(url.removeprefix("http://"), timeout=PATIENCE_SECONDS)
        connection.request("GET", "/ready")
        status = connection.getresponse().status
        connection.close()
        if status == 200:
            return
        assert time.monotonic() < deadline, f"/ready still gives {status}"
        time.sleep(0.05)


@pytest.fixture(scope="session")
def addresses() -> Iterator[dict[str, str]]:
    """What the playground printed after each label, such as `PD`."""
    command = [os.environ["TIDELINE"], "playground", "--empty"]
    for flag in ("--pd-addr", "--flight-addr", "--http-addr"):
        command += [flag, ANY_PORT]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout is not None
            printed: dict[str, str] = {}
            while not printed.keys() >= {"PD", "Flight SQL", "HTTP"}:
                line = process.stdout.readline()
                assert line, "the playground ended before it printed its addresses"
                label, _, value = line.partition(":")
                printed[label.strip()] = value.strip()
            wait_until_ready(printed["HTTP"])
            yield printed
            process.terminate()
            assert process.wait(PATIENCE_SECONDS) == 0
        finally:
            process.kill()


@pytest.fixture
def cursor(addresses: dict[str, str]) -> Iterator[dbapi.Cursor]:
    with (
        dbapi.connect(f"grpc://{addresses['Flight SQL']}", autocommit=True) as connection,
        connection.cursor() as cursor,
    ):
        yield cursor

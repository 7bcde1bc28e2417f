"""Times a large result on its way to Python, from Tideline and from a bare Flight server.

Usage: stream.py ADDRESS SQL COMMAND EXPECTED RUNS

COMMAND is SQL as a Flight SQL command, in hexadecimal. EXPECTED is a DuckDB query for the same
rows. The bare server is a process of its own that holds the batches as Tideline sent them, and
answers any request with them. The output is JSON: the rows, and for each client the median
seconds from Tideline and from the bare server.
"""

import json
import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from multiprocessing.connection import Connection

import adbc_driver_flightsql
import adbc_driver_manager
import duckdb
import pyarrow
from pyarrow import flight

Client = Callable[[str, str, bytes], AbstractContextManager[pyarrow.RecordBatchReader]]

START_TIMEOUT_SECONDS = 600


@contextmanager
def with_pyarrow(uri: str, _sql: str, command: bytes) -> Iterator[pyarrow.RecordBatchReader]:
    with flight.connect(uri) as client:
        info = client.get_flight_info(flight.FlightDescriptor.for_command(command))
        yield client.do_get(info.endpoints[0].ticket).to_reader()


@contextmanager
def with_adbc(uri: str, sql: str, _command: bytes) -> Iterator[pyarrow.RecordBatchReader]:
    with (
        adbc_driver_flightsql.connect(uri) as database,
        adbc_driver_manager.AdbcConnection(database) as connection,
        adbc_driver_manager.AdbcStatement(connection) as statement,
    ):
        statement.set_sql_query(sql)
        stream, _ = statement.execute_query()
        with pyarrow.RecordBatchReader.from_stream(stream) as reader:
            yield reader


CLIENTS: dict[str, Client] = {"pyarrow": with_pyarrow, "ADBC": with_adbc}


class BareServer(flight.FlightServerBase):  # type: ignore[misc]
    def __init__(self, table: pyarrow.Table) -> None:
        super().__init__("grpc://127.0.0.1:0")
        self.table = table

    def get_flight_info(self, _context: object, descriptor: flight.FlightDescriptor) -> object:
        # ADBC asks for the server's properties too, and can do without them.
        if b"CommandStatementQuery" not in descriptor.command:
            raise NotImplementedError
        return flight.FlightInfo(self.table.schema, descriptor, [flight.FlightEndpoint(b"all", [])])

    def do_get(self, _context: object, _ticket: flight.Ticket) -> object:
        return flight.RecordBatchStream(self.table)


def serve_bare(uri: str, sql: str, command: bytes, parent: Connection) -> None:
    """Sends its port to the parent, and serves until the parent is gone."""
    with with_pyarrow(uri, sql, command) as reader:
        table = reader.read_all()
    with BareServer(table) as server:
        parent.send(server.port)
        parent.poll(None)


def digest(rows: duckdb.DuckDBPyRelation) -> tuple[int, int]:
    """The number of rows, and a sum of their hashes."""
    [(count, hashes)] = rows.aggregate("count(*), sum(hash(*COLUMNS(*)))").fetchall()
    return count, hashes


def main() -> None:
    address, sql, hexadecimal, expected_sql, runs = sys.argv[1:]
    tideline, command = f"grpc://{address}", bytes.fromhex(hexadecimal)
    duckdb.execute("SET enable_progress_bar = false")
    expected_rows = duckdb.sql(expected_sql)
    assert expected_rows is not None
    expected = digest(expected_rows)

    processes = multiprocessing.get_context("spawn")
    ours, theirs = processes.Pipe()
    processes.Process(target=serve_bare, args=(tideline, sql, command, theirs), daemon=True).start()
    theirs.close()
    if not ours.poll(START_TIMEOUT_SECONDS):
        sys.exit("the bare server did not start")
    bare = f"grpc://127.0.0.1:{ours.recv()}"

    def once(client: Client, uri: str) -> float:
        start = time.perf_counter()
        with client(uri, sql, command) as reader:
            rows = sum(batch.num_rows for batch in reader)
            seconds = time.perf_counter() - start
        if rows != expected[0]:
            sys.exit(f"{uri} sent {rows} rows instead of {expected[0]}")
        return seconds

    def measure(client: Client, uri: str) -> float:
        with client(uri, sql, command) as reader:
            if digest(duckdb.from_arrow(reader)) != expected:
                sys.exit(f"{uri} sent other rows than the generator's")
        return statistics.median(once(client, uri) for _ in range(int(runs)))

    seconds = {
        name: [measure(client, uri) for uri in (tideline, bare)] for name, client in CLIENTS.items()
    }
    print(json.dumps({"rows": expected[0], "seconds": seconds}))


if __name__ == "__main__":
    main()

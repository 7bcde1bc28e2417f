"""Runs SQL in one of the engines that Tideline is compared with, and times it.

Usage: peer.py ENGINE DIRECTORY THREADS

Each line of standard input is a statement, as a JSON string. Each gets one line of JSON in
reply: its rows as text, and the seconds that the engine took to give its whole result. Turning
that result into text is not timed.
"""

import json
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import chdb.session
import duckdb

Rows = Iterable[Iterable[object]]
# Runs a statement to its end, and returns a function that reads the result.
Engine = Callable[[str], Callable[[], Rows]]

# DuckDB hands over a small result sooner as tuples, and a large one as Arrow. The warm-up
# shows which a query needs.
MAX_TUPLES = 300


def open_duckdb(database: str, threads: int) -> Engine:
    connection = duckdb.connect(database, config={"threads": threads})
    connection.execute("SET enable_progress_bar = false")

    large: set[str] = set()

    def run(sql: str) -> Callable[[], Rows]:
        if sql in large:
            table = connection.sql(sql).to_arrow_table()
            assert table is not None
            return lambda: zip(*(column.to_pylist() for column in table.columns), strict=True)
        rows = connection.execute(sql).fetchall()
        if len(rows) > MAX_TUPLES:
            large.add(sql)
        return lambda: rows

    return run


def open_clickhouse(directory: Path, threads: int) -> Engine:
    session = chdb.session.Session(str(directory))
    session.query(
        f"SET max_threads = {threads}, max_final_threads = {threads},"
        " output_format_decimal_trailing_zeros = 1"
    )

    def run(sql: str) -> Callable[[], Rows]:
        result = session.query(sql, "JSONCompactStringsEachRow")
        return lambda: map(json.loads, result.bytes().splitlines())

    return run


def open_engine(name: str, directory: Path, threads: int) -> Engine:
    match name:
        case "duckdb-file":
            return open_duckdb(str(directory / "bench.duckdb"), threads)
        case "duckdb-memory":
            return open_duckdb(":memory:", threads)
        case "clickhouse":
            return open_clickhouse(directory, threads)
        case _:
            sys.exit(f"unknown engine {name!r}")


def main() -> None:
    name, directory, threads = sys.argv[1:]
    run = open_engine(name, Path(directory), int(threads))
    for line in sys.stdin:
        sql = json.loads(line)
        start = time.perf_counter()
        read = run(sql)
        seconds = time.perf_counter() - start
        rows = [["NULL" if cell is None else str(cell) for cell in row] for row in read()]
        print(json.dumps({"answer": rows, "seconds": seconds}), flush=True)


if __name__ == "__main__":
    main()

"""Runs SQL in one of the engines that Tideline is compared with, and times it.

Usage: peer.py ENGINE DIRECTORY THREADS

Each line of standard input is a statement, as a JSON string. Each gets one line of JSON in
reply: under "Ok" its rows as text and the seconds that the engine took to give its whole result,
or under "Err" why it failed. Turning the result into text is not timed.
"""

import json
import sys
import time
from collections.abc import Callable, Iterable
from datetime import datetime
from pathlib import Path

import chdb.session
import datafusion
import duckdb
import pyarrow

Rows = Iterable[Iterable[object]]
# Runs a statement to its end, and returns a function that reads the result.
Engine = Callable[[str], Callable[[], Rows]]

# DuckDB hands over a small result sooner as tuples, and a large one as Arrow. The warm-up
# shows which a query needs.
MAX_TUPLES = 300


def arrow_rows(batches: Iterable[pyarrow.RecordBatch]) -> Rows:
    for batch in batches:
        yield from zip(*(column.to_pylist() for column in batch.columns), strict=True)


def as_text(cell: object) -> str:
    """As Arrow displays it."""
    if cell is None:
        return "NULL"
    return cell.isoformat() if isinstance(cell, datetime) else str(cell)


def open_duckdb(database: str, threads: int) -> Engine:
    connection = duckdb.connect(database, config={"threads": threads})
    connection.execute("SET enable_progress_bar = false")

    large: set[str] = set()

    def run(sql: str) -> Callable[[], Rows]:
        if sql in large:
            table = connection.sql(sql).to_arrow_table()
            assert table is not None
            return lambda: arrow_rows(table.to_batches())
        rows = connection.execute(sql).fetchall()
        if len(rows) > MAX_TUPLES:
            large.add(sql)
        return lambda: rows

    return run


def open_datafusion(threads: int) -> Engine:
    context = datafusion.SessionContext(datafusion.SessionConfig().with_target_partitions(threads))

    def run(sql: str) -> Callable[[], Rows]:
        batches = context.sql(sql).collect()
        return lambda: arrow_rows(batches)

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
        case "datafusion-memory" | "datafusion-parquet":
            return open_datafusion(threads)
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
        try:
            read = run(sql)
        except Exception as error:
            print(json.dumps({"Err": str(error)}), flush=True)
            continue
        seconds = time.perf_counter() - start
        rows = [[as_text(cell) for cell in row] for row in read()]
        print(json.dumps({"Ok": {"answer": rows, "seconds": seconds}}), flush=True)


if __name__ == "__main__":
    main()

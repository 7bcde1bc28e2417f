"""Queries from `adbc_driver_flightsql`."""

from datetime import date, datetime
from decimal import Decimal

import pytest
from adbc_driver_flightsql import dbapi


def test_rows_come_back_as_python_values(cursor: dbapi.Cursor) -> None:
    cursor.execute(
        "CREATE TABLE sales (id BIGINT PRIMARY KEY, item VARCHAR(16), price DECIMAL(10, 2),"
        " weight DOUBLE, day DATE, sold DATETIME)"
    )
    cursor.execute(
        "INSERT INTO sales VALUES (1, 'thé', 4.50, 0.25, '2024-02-29', '2024-02-29 12:30:00'),"
        " (2, NULL, NULL, NULL, NULL, NULL)"
    )
    cursor.execute("SELECT * FROM sales ORDER BY id")
    assert cursor.fetchall() == [
        (1, "thé", Decimal("4.50"), 0.25, date(2024, 2, 29), datetime(2024, 2, 29, 12, 30)),
        (2, None, None, None, None, None),
    ]
    cursor.execute("SELECT item, price FROM sales WHERE id > 2")
    empty = cursor.fetch_arrow_table()
    assert (empty.column_names, empty.num_rows) == (["item", "price"], 0)


def test_a_result_larger_than_a_grpc_message_arrives_whole(cursor: dbapi.Cursor) -> None:
    cursor.execute("CREATE TABLE numbers (n INT PRIMARY KEY)")
    cursor.execute("INSERT INTO numbers VALUES " + ", ".join(f"({n})" for n in range(300)))
    cursor.execute("SELECT a.n * 300 + b.n AS n, repeat('x', 200 + a.n) FROM numbers a, numbers b")
    table = cursor.fetch_arrow_table()
    assert table.nbytes > 16 << 20
    assert sorted(table["n"].to_pylist()) == list(range(300 * 300))


def test_the_same_statement_sees_each_new_commit(cursor: dbapi.Cursor) -> None:
    cursor.execute("CREATE TABLE events (id INT PRIMARY KEY)")
    with cursor.connection.cursor() as reader:
        for count in range(1, 4):
            cursor.execute(f"INSERT INTO events VALUES ({count})")
            reader.execute("SELECT count(*) FROM events")
            assert reader.fetchall() == [(count,)]


def test_an_error_names_its_cause_and_leaves_the_connection_open(cursor: dbapi.Cursor) -> None:
    with pytest.raises(dbapi.ProgrammingError, match="nowhere"):
        cursor.execute("SELECT * FROM nowhere")
    cursor.execute("SELECT 1")
    assert cursor.fetchall() == [(1,)]

"""Rows written by Python's `tikv_client`, encoded here without any of Tideline's code."""

import pytest
from adbc_driver_flightsql import dbapi
from tikv_client import TransactionClient


def ordered(number: int) -> bytes:
    return (number + (1 << 63)).to_bytes(8, "big")


def record_key(table_id: int, handle: int) -> bytes:
    return b"t" + ordered(table_id) + b"_r" + ordered(handle)


def row(name: str, score: int) -> bytes:
    """Row format v2, with columns 2 and 3 not null: header, ids, end offsets, cells."""
    text = name.encode()
    ends = len(text).to_bytes(2, "little") + (len(text) + 8).to_bytes(2, "little")
    return (
        bytes([128, 0, 2, 0, 0, 0, 2, 3]) + ends + text + score.to_bytes(8, "little", signed=True)
    )


@pytest.mark.parametrize("mode", ["optimistic", "pessimistic"])
def test_committed_rows_appear_in_sql(
    addresses: dict[str, str], cursor: dbapi.Cursor, mode: str
) -> None:
    table = f"{mode}_scores"

    def rows() -> list[tuple[object, ...]]:
        cursor.execute(f"SELECT * FROM {table} ORDER BY id")
        return cursor.fetchall()

    cursor.execute(f"CREATE TABLE {table} (id BIGINT PRIMARY KEY, name TEXT, score BIGINT)")
    assert rows() == []
    cursor.execute(f"SELECT table_id FROM tideline.tables WHERE table_name = '{table}'")
    [(table_id,)] = cursor.fetchall()
    client = TransactionClient.connect([addresses["PD"]])
    long_name = "b" * 1000

    transaction = client.begin(pessimistic=mode == "pessimistic")
    transaction.put(record_key(table_id, -1), row("ada", -7))
    transaction.put(record_key(table_id, 2), row(long_name, 1 << 40))
    assert rows() == []
    transaction.commit()
    assert rows() == [(-1, "ada", -7), (2, long_name, 1 << 40)]

    transaction = client.begin(pessimistic=mode == "pessimistic")
    assert transaction.get(record_key(table_id, -1)) == row("ada", -7)
    transaction.put(record_key(table_id, -1), row("ada", 8))
    transaction.delete(record_key(table_id, 2))
    transaction.commit()
    assert rows() == [(-1, "ada", 8)]

    transaction = client.begin(pessimistic=mode == "pessimistic")
    transaction.delete(record_key(table_id, -1))
    transaction.rollback()
    assert rows() == [(-1, "ada", 8)]

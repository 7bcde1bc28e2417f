"""The read modes, from `adbc_driver_flightsql`."""

import pytest
from adbc_driver_flightsql import DatabaseOptions, dbapi

COUNT = "SELECT count(*) FROM ticks"


def count(cursor: dbapi.Cursor, sql: str = COUNT) -> object:
    cursor.execute(sql)
    return cursor.fetchall()[0][0]


@pytest.mark.filterwarnings("ignore:Cannot disable autocommit")
def test_only_a_read_only_transaction_holds_a_snapshot(
    addresses: dict[str, str], cursor: dbapi.Cursor
) -> None:
    cursor.execute("CREATE TABLE ticks (id INT PRIMARY KEY)")
    with dbapi.connect(f"grpc://{addresses['Flight SQL']}") as default, default.cursor() as reader:
        assert count(reader) == 0
        cursor.execute("INSERT INTO ticks VALUES (1)")
        assert count(reader) == 1

        reader.execute("START TRANSACTION READ ONLY")
        cursor.execute("INSERT INTO ticks VALUES (2)")
        reader.execute(COUNT)
        held = reader.fetch_arrow_table()
        assert held[0].to_pylist() == [1]
        reader.execute("COMMIT")
        assert count(reader) == 2
        assert (
            count(reader, f"{COUNT} AS OF TIMESTAMP {int(held.schema.metadata[b'read_ts'])}") == 1
        )


def test_a_header_sets_a_variable(addresses: dict[str, str]) -> None:
    header = {DatabaseOptions.RPC_CALL_HEADER_PREFIX.value + "time-zone": "Mars/Olympus"}
    with (
        pytest.raises(dbapi.ProgrammingError, match="time_zone is an offset"),
        dbapi.connect(
            f"grpc://{addresses['Flight SQL']}", db_kwargs=header, autocommit=True
        ) as connection,
        connection.cursor() as cursor,
    ):
        cursor.execute("SELECT 1")

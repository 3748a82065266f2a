"""Takes the tables of an SQLite file, and puts them back."""

import sqlite3
from contextlib import closing


def take(path):
    with closing(sqlite3.connect(path)) as database:
        database.row_factory = sqlite3.Row
        parts = database.execute("SELECT * FROM sqlite_master WHERE name NOT LIKE 'sqlite%'").fetchall()
        taken = {"schema": [" ".join(part["sql"].split()) for part in parts]}
        for table in [part["name"] for part in parts if part["type"] == "table"]:
            rows = [dict(row) for row in database.execute(f"SELECT * FROM {table} ORDER BY id")]
            taken[table] = [_with_body(row, bytes.decode) for row in rows]
    return taken


def put(path, tables):
    with closing(sqlite3.connect(path)) as database, database:
        for statement in tables["schema"]:
            database.execute(statement)
        for table in tables.keys() - {"schema"}:
            for row in tables[table]:
                statement = f"INSERT INTO {table} ({', '.join(row)}) VALUES (:{', :'.join(row)})"
                database.execute(statement, _with_body(row, str.encode))


def _with_body(row, convert):
    return row | {"body": convert(row["body"])} if "body" in row else row

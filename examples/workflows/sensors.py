"""Sensors send readings one by one, and a worker stores them in batches.

In this directory, run `jobsctl dev sensors`, and `python sensors.py` in a second terminal.
"""

import random
import sqlite3
from contextlib import closing
from dataclasses import astuple, dataclass

import jobs

TABLE = "CREATE TABLE IF NOT EXISTS readings (sensor, number, celsius, PRIMARY KEY (sensor, number))"


@dataclass
class Reading:
    sensor: str
    number: int
    celsius: float


@jobs.aggregator(size=200, wait="500ms", queue_name="readings", throws=ValueError)
def store_readings(readings: list[Reading]) -> None:
    """One transaction for each batch. The primary key makes a repeated reading harmless."""
    if any(reading.celsius < -273.15 for reading in readings):
        raise ValueError("A reading is below absolute zero.")
    with closing(sqlite3.connect("readings.db", timeout=30)) as database, database:
        database.execute(TABLE)
        database.executemany("INSERT OR IGNORE INTO readings VALUES (?, ?, ?)", map(astuple, readings))
    print(f"Stored a batch of {len(readings)}")


if __name__ == "__main__":
    with jobs.bulk():
        store_readings.send(Reading("broken", 0, -999.0))
        for number in range(100):
            for sensor in ("attic", "cellar", "garden", "hall", "kitchen"):
                store_readings.send(Reading(sensor, number, round(random.gauss(18, 3), 1)))
    print("Sent 501 readings. 500 go into readings.db, and the broken one into `jobsctl dead list`.")

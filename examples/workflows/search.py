"""A search that asks three sources at once, and shows what has come by the deadline.

In this directory, run `jobsctl dev search`, and `python search.py kettle` in a second terminal.
"""

import asyncio
import sys
from dataclasses import dataclass

import jobs

PRODUCTS = ["Steel kettle", "Glass kettle", "Teapot"]
REVIEWS = ["This kettle boils fast", "The teapot drips"]


@dataclass
class Hit:
    source: str
    title: str


def find(source: str, titles: list[str], query: str) -> list[Hit]:
    return [Hit(source, title) for title in titles if query.casefold() in title.casefold()]


# Nobody waits for a late answer, so these are never retried.
@jobs.actor(queue_name="search", max_retries=0)
def products(query: str) -> list[Hit]:
    return find("products", PRODUCTS, query)


@jobs.actor(queue_name="search", max_retries=0)
def reviews(query: str) -> list[Hit]:
    return find("reviews", REVIEWS, query)


@jobs.actor(queue_name="search", max_retries=0)
async def archive(query: str) -> list[Hit]:
    await asyncio.sleep(10)  # A source that is too slow today.
    return find("archive", ["Copper kettle"], query)


def search(query: str) -> None:
    sources = [products, reviews, archive]
    answers = jobs.gather([source.message(query) for source in sources], timeout="3s")
    for hits in answers:
        for hit in hits or []:
            print(f"{hit.source}: {hit.title}")
    for index in answers.missing:
        print(f"No answer from {sources[index].actor_name}")


if __name__ == "__main__":
    search(" ".join(sys.argv[1:]) or "kettle")

"""Payload stores for tests: a folder, and S3 as moto's server emulates it on loopback."""

import os
from uuid import uuid4

from support.waiting import wait_until

LARGE = 9 * 2**20

TASKS = """
import hashlib, os, time
import jobs, ledger

def digest(text):
    return hashlib.sha256(text.encode()).hexdigest()

def until(name):
    while not os.path.exists(name):
        time.sleep(0.02)

@jobs.actor(max_retries=1, min_backoff="1ms", max_backoff="1ms")
def work(label: str, data: str, needs: str = "."):
    ledger.record("tried", label=label, attempt=jobs.current().attempt, digest=digest(data))
    if not os.path.exists(needs):
        raise OSError("not yet")
    ledger.record("done", label=label, digest=digest(data))
"""


def text(size=LARGE):
    return os.urandom(size // 2).hex()


class Store:
    def bodies(self):
        return [name for name in self.files() if "/bodies/" in name]

    def wait_until_empty(self, timeout=60):
        __tracebackhide__ = True
        wait_until(lambda: not self.files(), timeout, lambda: f"left behind: {self.files()}", interval=0.1)


class Folder(Store):
    def __init__(self, path):
        self.path = path
        self.env = {"JOBS_PAYLOAD_URL": path.as_uri()}

    def files(self):
        return [f"{folder}/{name}" for folder, _, names in os.walk(self.path) for name in names]

    def go_down(self):
        self.path.rename(f"{self.path}-away")

    def come_back(self):
        os.rename(f"{self.path}-away", self.path)


class Bucket(Store):
    """Everything but the test's own look at it goes through a proxy."""

    def __init__(self, moto, proxy):
        import boto3

        self.name, self.proxy = f"bucket-{uuid4()}", proxy(moto.endpoint)
        self.env = {
            "JOBS_PAYLOAD_URL": f"s3://{self.name}/some/prefix",
            "AWS_ENDPOINT_URL_S3": self.proxy.url,
            "AWS_SESSION_TOKEN": "dummy-token",
        }
        self._client = boto3.Session().client("s3", endpoint_url=moto.endpoint, region_name="us-east-1")
        self._client.create_bucket(Bucket=self.name)

    def files(self):
        return [each["Key"] for each in self._client.list_objects_v2(Bucket=self.name).get("Contents", [])]

    def go_down(self):
        self.proxy.refuse()

    def come_back(self):
        self.proxy.resume()

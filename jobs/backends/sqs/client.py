"""Requests to SQS and SNS through boto3, with our own retries and errors."""

from __future__ import annotations

import logging
import math
import random
import threading
import time
from collections.abc import Iterator
from typing import Any

import boto3
from botocore import xform_name
from botocore.config import Config

from jobs.backends.sqs import errors
from jobs.backends.sqs.names import Names
from jobs.backends.sqs.options import Options
from jobs.core.errors import BrokerUnavailable, ConfigError, Error, InvalidJob, SendTimeout

log = logging.getLogger("jobs.sqs")

PASSING = (BrokerUnavailable, SendTimeout)
_WARN_EVERY = 30.0


def backoff(tries: int) -> float:
    return min(0.05 * 2.0 ** min(tries, 6), 2.0) * random.uniform(0.5, 1)


class Client:
    """For one process. An action is named with its service, such as "sqs:SendMessageBatch"."""

    def __init__(self, names: Names, options: Options, timeout: float) -> None:
        self.names, self.options, self.timeout = names, options, timeout
        self.connected = True
        self._lock = threading.Lock()
        self._clients: dict[tuple[str, bool], Any] = {}
        self._session: Any = None
        self._urls: dict[str, str] = {}
        self._warned, self._owes_news = -math.inf, False

    def once(self, action: str, name: str = "", /, **params: Any) -> dict[str, Any]:
        """One try, on the queue or the topic of that name."""
        service, _, operation = action.partition(":")
        if name:
            params |= (
                {"QueueUrl": self._url(name)} if service == "sqs" else {"TopicArn": self.arn(name, "sns")}
            )
        try:
            client = self._client(service, polling="WaitTimeSeconds" in params)
            answer: dict[str, Any] = getattr(client, xform_name(operation))(**params)
        except Exception as cause:  # botocore lets some of urllib3's errors through.
            subject = name or params.get("QueueName") or params.get("Name") or f"{self.names.prefix}*"
            error = errors.of_exception(cause, action.removesuffix("Batch"), subject)
            if isinstance(error, errors.Expired | errors.NoLogin):
                self._session = None  # The next try looks for credentials again.
            if isinstance(error, PASSING):
                self.note_trouble(error)
            raise error from None
        if self._owes_news:
            log.info("AWS answers again.")
        self.connected, self._owes_news = True, False
        return answer

    def call(self, action: str, name: str = "", /, **params: Any) -> dict[str, Any]:
        """Try for as long as a send may take."""
        deadline, tries = time.monotonic() + self.timeout, 0
        while True:
            try:
                return self.once(action, name, **params)
            except InvalidJob as error:
                raise ConfigError(str(error)) from None
            except PASSING as error:
                if (left := deadline - time.monotonic()) <= 0:
                    raise BrokerUnavailable(str(error)) from None
                time.sleep(min(backoff(tries := tries + 1), left))

    def pages(self, action: str, field: str, name: str = "", /, **params: Any) -> Iterator[Any]:
        while True:
            page = self.call(action, name, **params)
            yield from page.get(field, ())
            if not page.get("NextToken"):
                return
            params["NextToken"] = page["NextToken"]

    def attributes(self, name: str) -> dict[str, str] | None:
        """None if there is no such queue."""
        try:
            return dict(self.call("sqs:GetQueueAttributes", name, AttributeNames=["All"])["Attributes"])
        except errors.Missing:
            return None

    def tags(self, name: str) -> dict[str, str] | None:
        try:
            return dict(self.call("sqs:ListQueueTags", name).get("Tags", {}))
        except errors.Missing:
            return None

    def listed(self, prefix: str) -> list[str]:
        """AWS may take a minute to list a new queue."""
        urls = self.pages("sqs:ListQueues", "QueueUrls", QueueNamePrefix=prefix, MaxResults=1000)
        return [url.rpartition("/")[2] for url in urls]

    def arn(self, name: str, service: str = "sqs") -> str:
        """The account is read from a queue's URL, which needs no further right."""
        account = (next(iter(self._urls.copy().values()), "") or self._url(self.names.delayed)).split("/")[-2]
        partition = self._client("sqs", polling=False).meta.partition
        return f"arn:{partition}:{service}:{self.options.region}:{account}:{name}"

    def note_trouble(self, error: Error) -> None:
        self.connected = False
        if time.monotonic() - self._warned > _WARN_EVERY:
            self._warned, self._owes_news = time.monotonic(), True
            log.warning("%s. Trying again.", str(error).rstrip("."))

    def _url(self, name: str) -> str:
        if name not in self._urls:
            self._urls[name] = self.once("sqs:GetQueueUrl", QueueName=name)["QueueUrl"]
        return self._urls[name]

    def _client(self, service: str, *, polling: bool) -> Any:
        with self._lock:  # A session is not safe among threads, and its clients are.
            if (session := self._session) is None:
                session = self._session = boto3.Session(region_name=self.options.region)
                self._clients = {}
            if (service, polling) not in self._clients:
                config = Config(
                    retries={"mode": "standard", "total_max_attempts": 1},
                    connect_timeout=min(self.timeout, 5),
                    read_timeout=min(self.timeout, 10) + polling * self.options.wait_time,
                    max_pool_connections=256,
                    parameter_validation=False,
                    tcp_keepalive=True,
                )
                self._clients[service, polling] = session.client(service, config=config)
            return self._clients[service, polling]

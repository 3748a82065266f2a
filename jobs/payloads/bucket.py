"""Payloads under a prefix in an S3 bucket."""

from __future__ import annotations

import os
from contextlib import suppress
from typing import Any

from jobs.core.settings import Settings
from jobs.payloads.files import Files


class Bucket(Files):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._bucket, _, prefix = settings.payload_url.removeprefix("s3://").partition("/")
        self._base = f"{prefix.rstrip('/')}/{settings.namespace}/".lstrip("/")
        self._timeout = settings.send_timeout
        self._clients: dict[int, Any] = {}  # By process, since a fork must not share its connections.

    def put(self, name: str, data: bytes) -> None:
        with self._reaching():
            self._s3.put_object(Bucket=self._bucket, Key=self._base + name, Body=data)

    def get(self, name: str) -> bytes | None:
        with self._reaching(), suppress(self._s3.exceptions.NoSuchKey):
            data: bytes = self._s3.get_object(Bucket=self._bucket, Key=self._base + name)["Body"].read()
            return data
        return None

    def delete(self, name: str) -> None:
        with self._reaching():
            self._s3.delete_object(Bucket=self._bucket, Key=self._base + name)

    def list(self, folder: str, prefix: str = "") -> dict[str, float]:
        start = f"{self._base}{folder}/"
        with self._reaching():
            pages = self._s3.get_paginator("list_objects_v2").paginate(
                Bucket=self._bucket, Prefix=start + prefix
            )
            found = (each for page in pages for each in page.get("Contents", ()))
            return {each["Key"].removeprefix(start): each["LastModified"].timestamp() for each in found}

    @property
    def _s3(self) -> Any:
        if (pid := os.getpid()) not in self._clients:
            import boto3
            from botocore.config import Config

            retries = {"mode": "standard", "total_max_attempts": 2}
            config = Config(connect_timeout=self._timeout, read_timeout=self._timeout, retries=retries)
            self._clients.setdefault(pid, boto3.Session().client("s3", config=config))
        return self._clients[pid]

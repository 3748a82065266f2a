"""An HTTP proxy in front of an emulator of AWS, which counts requests, and fails them as AWS does."""

import asyncio
import json
import threading
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import parse_qsl, urlsplit

from jobs.dev.process import HOST, free_port


@dataclass
class Request:
    action: str  # As IAM has it, such as "sqs:SendMessage" for a batch too.
    params: dict

    @property
    def name(self):
        """Of its queue or its topic."""
        places = ("QueueUrl", "QueueName", "TopicArn", "Name")
        found = next(filter(None, map(self.params.get, places)), "")
        return (
            found.replace(":", "/").rpartition("/")[2]
            or self.params.get("SubscriptionArn", ":::::").split(":")[5]
        )


@dataclass
class Refuse:
    """Answer with an error, and pass nothing on."""

    code: str
    status: int = 400


@dataclass
class FailEntries:
    """Fail these entries of a batch, and pass the others on."""

    ids: list
    code: str = "InternalError"
    sender_fault: bool = False


DROP_REPLY = "Pass it on, and close the connection instead of answering."


class AwsProxy:
    """`rule(request)` may return a fault. `latency` is added to each request, in seconds."""

    def __init__(self, target, latency=0.0):
        self.rule = lambda request: None
        self.requests, self.faults = Counter(), Counter()
        self._target, self._latency, port = urlsplit(target), latency, free_port()
        self.endpoint = f"http://{HOST}:{port}"
        self._loop = asyncio.new_event_loop()
        self._server = self._loop.run_until_complete(asyncio.start_server(self._serve, HOST, port))
        self._thread = threading.Thread(target=self._loop.run_forever, name="aws-proxy", daemon=True)
        self._thread.start()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        async def close():
            self._server.close()
            for task in (tasks := asyncio.all_tasks() - {asyncio.current_task()}):
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

        asyncio.run_coroutine_threadsafe(close(), self._loop).result(10)
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _serve(self, reader, writer):
        upstream = []
        with suppress(OSError, asyncio.IncompleteReadError, asyncio.CancelledError):
            while reply := await self._answer(*await _read(reader), upstream):
                writer.write(reply)
        for each in (writer, *upstream[1:]):
            each.transport.abort()

    async def _answer(self, line, headers, body, upstream):
        if target := headers.get("x-amz-target"):
            request = Request("sqs:" + target.rpartition(".")[2].removesuffix("Batch"), json.loads(body))
        else:
            params = dict(parse_qsl(body.decode()))
            request = Request("sns:" + params["Action"].removesuffix("Batch"), params)
        self.requests[request.action] += 1
        if fault := self.rule(request):
            self.faults[type(fault).__name__] += 1
        await asyncio.sleep(self._latency)
        if isinstance(fault, Refuse):
            error = json.dumps({"__type": f"com.amazonaws.sqs#{fault.code}", "message": "The proxy says so."})
            xml = f"<ErrorResponse><Error><Code>{fault.code}</Code></Error></ErrorResponse>"
            return _message(f"HTTP/1.1 {fault.status} No", {}, (error if target else xml).encode())
        if isinstance(fault, FailEntries):
            kept = [each for each in request.params["Entries"] if each["Id"] not in fault.ids]
            body = json.dumps(request.params | {"Entries": kept}).encode() if kept else None
        reply = await self._pass_on(line, headers, body, upstream) if body else ("HTTP/1.1 200 OK", {}, b"{}")
        if isinstance(fault, FailEntries) and " 200 " in reply[0]:
            said = json.loads(reply[2])
            failed = [{"Id": id, "Code": fault.code, "SenderFault": fault.sender_fault} for id in fault.ids]
            reply = *reply[:2], json.dumps(said | {"Failed": said.get("Failed", []) + failed}).encode()
        return None if fault is DROP_REPLY else _message(*reply)

    async def _pass_on(self, line, headers, body, upstream):
        upstream[:] = upstream or await asyncio.open_connection(self._target.hostname, self._target.port)
        upstream[1].write(_message(line, headers, body))
        reply = await _read(upstream[0])
        if reply[1].get("connection") == "close":
            upstream.pop().close()
            upstream.clear()
        return reply


async def _read(reader):
    line, *rest = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
    headers = {name.lower(): value.strip() for name, _, value in (each.partition(":") for each in rest)}
    return line, headers, await reader.readexactly(int(headers.get("content-length", 0)))


def _message(line, headers, body):
    kept = {name: value for name, value in headers.items() if name not in ("connection", "x-amz-crc32")}
    head = "".join(f"{name}: {value}\r\n" for name, value in (kept | {"content-length": len(body)}).items())
    return f"{line}\r\n{head}\r\n".encode() + body

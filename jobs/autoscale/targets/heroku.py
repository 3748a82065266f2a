"""Workers as the dynos of one process type, scaled through Heroku's formation API."""

import http.client
import re
import urllib.error
import urllib.request
from collections.abc import Sequence

import msgspec

from jobs.autoscale.targets.base import TIMEOUT, Target, TargetError, Worker, trim_from_end
from jobs.core.errors import ConfigError

API_URL = "https://api.heroku.com"


class _Formation(msgspec.Struct):
    quantity: int


class Heroku(Target):
    """Cedar removes the dynos with the highest numbers, so one at risk keeps those below it.

    Fir's dynos have no numbers, and any may go. There one at risk matches no name, and so keeps them all.
    """

    recheck = 30.0  # an account has 4,500 calls an hour, for everything it does

    def __init__(self, app: str, process: str, token: str, api_url: str = API_URL) -> None:
        for option, value in (("--heroku-app", app), ("--heroku-process", process)):
            if not re.fullmatch(r"[-\w]{1,128}", value, re.ASCII):
                raise ConfigError(f"{option} must be a name of letters, digits, - and _, not {value!r}.")
        if not re.fullmatch(r"[!-~]+", token.strip()):
            raise ConfigError("Set HEROKU_API_KEY to a token from `heroku authorizations:create`.")
        if not api_url.startswith(("https://", "http://")):
            raise ConfigError(f"HEROKU_API_URL must be a URL such as {API_URL}.")
        self.name = f"heroku:{app}/{process}"
        self._process = process
        self._token = token.strip()
        self._url = f"{api_url.rstrip('/')}/apps/{app}/formation/{process}"

    def count(self, workers: Sequence[Worker]) -> int:
        return self._request("GET")

    def scale(self, current: int, wanted: int, workers: Sequence[Worker]) -> int:
        if wanted < current:
            wanted = trim_from_end([f"{self._process}.{n + 1}" for n in range(current)], wanted, workers)
        if wanted == current:
            return current
        return self._request("PATCH", msgspec.json.encode(_Formation(wanted)))

    def _request(self, method: str, body: bytes | None = None) -> int:
        headers = {"Accept": "application/vnd.heroku+json; version=3", "Content-Type": "application/json"}
        request = urllib.request.Request(self._url, body, headers, method=method)
        request.add_unredirected_header("Authorization", f"Bearer {self._token}")
        try:
            try:
                with urllib.request.urlopen(request, timeout=TIMEOUT) as response:
                    return msgspec.json.decode(response.read(), type=_Formation).quantity
            except urllib.error.HTTPError as error:
                with error:
                    detail = " ".join(error.read(500).decode(errors="replace").split())
                raise TargetError(f"Heroku answered {error.code} for {self.name}: {detail}") from error
        except (OSError, http.client.HTTPException, msgspec.DecodeError) as error:
            raise TargetError(f"Could not read Heroku's answer for {self.name}: {error}") from error

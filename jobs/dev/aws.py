"""An emulator of SQS, SNS and S3 on loopback."""

import sys
from importlib.util import find_spec
from pathlib import Path

from jobs.dev.process import HOST, Server
from jobs.dev.programs import SetupError

REGION = "eu-west-1"


class Moto(Server):
    """It keeps everything in memory, so a stop forgets every message."""

    url = f"sqs://{REGION}"

    def __init__(self, directory: str | Path, *, port: int | None = None) -> None:
        super().__init__(directory, port)
        if not all(map(find_spec, ("moto", "flask_cors"))):
            raise SetupError("A local SQS needs moto. Run: pip install 'moto[s3]' flask-cors")
        self.endpoint = f"http://{HOST}:{self.port}"

    def variables(self) -> dict[str, str]:
        """The environment that leads boto3 here, and keeps it from any real account."""
        return {
            "AWS_ENDPOINT_URL": self.endpoint,
            **{f"AWS_ENDPOINT_URL_{service}": self.endpoint for service in ("SQS", "SNS", "S3")},
            "AWS_DEFAULT_REGION": REGION,
            "AWS_ACCESS_KEY_ID": "local",
            "AWS_SECRET_ACCESS_KEY": "local",
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def command(self) -> list[str]:
        return [sys.executable, "-P", str(Path(__file__).with_name("moto_server.py")), HOST, str(self.port)]

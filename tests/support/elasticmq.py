"""ElasticMQ, a second emulator of SQS, which is far quicker than moto and has no SNS. It needs Java and Maven."""

import subprocess

from jobs.dev.aws import Moto
from jobs.dev.process import HOST
from jobs.dev.programs import cache_directory

VERSION = "1.6.14"
_POM = f"""<project>
  <modelVersion>4.0.0</modelVersion><groupId>jobs</groupId><artifactId>emulator</artifactId><version>1</version>
  <dependencies><dependency>
    <groupId>org.elasticmq</groupId><artifactId>elasticmq-server_2.13</artifactId><version>{VERSION}</version>
  </dependency></dependencies>
</project>"""


class ElasticMQ(Moto):
    def prepare(self):
        super().prepare()
        self._home = cache_directory() / f"elasticmq-{VERSION}"
        if not (self._home / ".complete").exists():
            self._home.mkdir(parents=True, exist_ok=True)
            (self._home / "pom.xml").write_text(_POM)
            fetch = [
                "mvn",
                "--quiet",
                "--batch-mode",
                "dependency:copy-dependencies",
                "-DoutputDirectory=jars",
            ]
            subprocess.run(fetch, cwd=self._home, check=True)
            (self._home / ".complete").touch()

    def command(self):
        settings = {
            "rest-sqs.bind-hostname": HOST,
            "rest-sqs.bind-port": self.port,
            "rest-stats.enabled": "false",
            "node-address.host": "*",
        }
        options = [f"-D{name}={value}" for name, value in settings.items()]
        return ["java", "-Xmx1g", *options, "-cp", f"{self._home}/jars/*", "org.elasticmq.server.Main"]

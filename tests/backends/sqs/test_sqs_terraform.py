"""The printed Terraform, applied to moto by OpenTofu, and each role held to the policy that it made."""

import json
import os
import subprocess
from fnmatch import fnmatchcase

import pytest

from jobs.dev.programs import install
from support import wait_until
from support.aws_proxy import Refuse
from support.sqs import aws_client

TASKS = """
import os
import jobs, ledger

@jobs.actor(queue_name="mail.out", max_retries=0)
def work(number: int):
    ledger.record("done", number=number)
    assert number or os.path.exists("go")

@jobs.actor(queue_name="ledger", order_by="{key}")
def post(key: str):
    ledger.record("posted")

@jobs.subscriber(["orders.*", "${odd}"], group="billing", where={"n": [1]})
def bill(event):
    ledger.record("billed", topic=event.topic)

@jobs.subscriber("orders.#", group="audit", ordered=True)
def audit(event):
    ledger.record("audited")
"""
SENDS = """
import jobs, tasks

tasks.work.send(0)
tasks.work.with_options(delay="1s").send(1)
tasks.work.with_options(delay="1d").send(2)
tasks.post.send("k")
jobs.publish("orders.made", 1, key="k", attributes={"n": 1})
jobs.publish("orders.made", 1, attributes={"n": 2}, delay="1s")
jobs.publish("${odd}", 1, attributes={"n": 1})
"""
PROVIDER = """
terraform {
  required_providers {
    aws = { source = "registry.terraform.io/hashicorp/aws" }
  }
}
provider "aws" {
  skip_credentials_validation = true
  skip_metadata_api_check     = true
}
"""


@pytest.mark.slow
def test_printing_asks_nothing_of_aws(app, aws_proxy):
    app.write(TASKS)
    printed = app.cli("topology", "tasks", "--terraform", check=True).stdout
    kinds = {"sqs_queue": 15, "sns_topic": 2, "sns_topic_subscription": 4, "cloudwatch_metric_alarm": 4}
    assert {kind: printed.count(f'resource "aws_{kind}" ') for kind in kinds} == kinds
    assert '"$${odd}"' in printed and not aws_proxy.requests
    elsewhere = app.cli("topology", "tasks", "--terraform", env={"JOBS_BROKER_URL": "amqp://127.0.0.1:1"})
    assert "--terraform is for SQS" in elsewhere.stderr


@pytest.mark.long
@pytest.mark.timeout(900)
def test_each_role_works_on_what_terraform_made_with_the_rights_that_it_gave(app, aws_proxy, request):
    def tofu(*arguments):
        options = {"TF_CLI_CONFIG_FILE": os.devnull, "AWS_ENDPOINT_URL_SQS": app.endpoint}
        options |= dict.fromkeys(("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_SNS"), app.endpoint)
        command = [prefix / "bin/tofu", *arguments, "-no-color"]
        done = subprocess.run(
            command, cwd=app.directory, env=os.environ | options, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr

    def act_as(role):
        iam = aws_client("iam", app.endpoint)
        (arn,) = [
            each["Arn"] for each in iam.list_policies(Scope="Local")["Policies"] if each["Arn"].endswith(role)
        ]
        statements = iam.get_policy_version(PolicyArn=arn, VersionId="v1")["PolicyVersion"]["Document"][
            "Statement"
        ]

        def rule(request):
            resource = f"arn:aws:{request.action[:3]}:eu-west-1:123456789012:{request.name}"
            for each in statements:
                if request.action in each["Action"] and any(
                    fnmatchcase(resource, p) for p in each["Resource"]
                ):
                    return None
            refused.append((role, request.action, request.name))
            return Refuse("AccessDenied", 403)

        aws_proxy.rule = rule

    prefix, refused = install("opentofu", "terraform-provider-aws"), []
    request.getfixturevalue("aws")  # It empties the emulator afterwards.
    app.reach_through(aws_proxy.endpoint)
    app.write(TASKS)
    (app.directory / "jobs.tf").write_text(app.cli("topology", "tasks", "--terraform", check=True).stdout)
    (app.directory / "provider.tf").write_text(PROVIDER)
    tofu("init", f"-plugin-dir={prefix / 'plugins'}")
    tofu("apply", "-auto-approve", "-parallelism=30")
    assert len(json.loads((app.directory / "terraform.tfstate").read_text())["resources"]) == 31

    act_as("sender")
    app.run(SENDS)
    act_as("worker")
    worker = app.worker()
    for event, count in {"done": 2, "posted": 1, "billed": 2, "audited": 2}.items():
        app.wait_for(event, count)
    wait_until(lambda: app.depth("mail.out:dead"))
    assert "Found no problems" in app.cli("doctor", "tasks").stdout
    act_as("operator")
    (app.directory / "go").touch()
    app.run("import jobs; assert jobs.dead.replay(all=True).count == 1")
    app.wait_for("done", 2, number=0)
    assert worker.stop() == 0 and refused == []

    act_as("worker")
    app.write("import jobs\njobs.actor(print, queue_name='unplanned')", "more")
    assert "may not create it" in app.cli("worker", "more").stderr

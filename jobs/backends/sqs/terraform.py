"""All that a namespace needs on AWS, as Terraform. Nothing is asked of AWS to print it."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import urlsplit

from jobs.backends.sqs import checks, deploys, layout
from jobs.backends.sqs.names import Names
from jobs.core.queues import Broadcast, Group, WorkQueue
from jobs.core.settings import Settings

_HEAD = """# Printed by `jobsctl topology --terraform`. Print and apply it again when a queue or a subscriber changes.

variable "{label}alarm_actions" {{
  description = "The ARNs to tell when a queue has dead letters."
  type        = list(string)
  default     = []
}}
"""
_TO_SEND = ["sqs:GetQueueAttributes", "sqs:GetQueueUrl", "sqs:ListQueueTags", "sqs:SendMessage"]
_TO_TAKE = ["sqs:ChangeMessageVisibility", "sqs:DeleteMessage", "sqs:ReceiveMessage"]
_TO_INSPECT = ["sns:GetSubscriptionAttributes", "sns:ListSubscriptionsByTopic"]


class _Code(str):
    """An expression, where any other string is text."""


def render(settings: Settings, queues: Sequence[WorkQueue]) -> str:
    checks.refuse_the_impossible(settings, queues)
    names = Names(settings.namespace)
    blocks = [*_queue(names, layout.Queue(names.delayed))]
    for topic, attributes in ((names.topic, {}), (names.keyed_topic, layout.FIFO_TOPIC)):
        blocks.append(_resource("aws_sns_topic", topic, {"name": topic, **_arguments(attributes)}))
    for queue in queues:
        dead, *others = layout.queues_of(names, queue)
        tags = dead.tags | (deploys.tags_of(queue) if queue.interests else {})
        for each in (dead._replace(tags=tags), *others):
            blocks += _queue(names, each)
        blocks += [
            _alarm(names, dead.name),
            *(_subscriptions(names, queue) if isinstance(queue, Group) else ()),
        ]
    return "\n".join([_HEAD.format(label=_label(names.prefix)), *blocks, *_policies(names, settings, queues)])


def _queue(names: Names, queue: layout.Queue) -> Iterator[str]:
    policies = queue.policies(names, _arn)
    arguments = {"name": queue.name, **_arguments(queue.attributes()), "max_message_size": 2**20}
    if "RedrivePolicy" in policies:
        arguments["redrive_policy"] = _json(policies["RedrivePolicy"])
    yield _resource("aws_sqs_queue", queue.name, arguments | ({"tags": queue.tags} if queue.tags else {}))
    if "Policy" in policies:
        url = _Code(f"aws_sqs_queue.{_label(queue.name)}.url")
        yield _resource(
            "aws_sqs_queue_policy", queue.name, {"queue_url": url, "policy": _json(policies["Policy"])}
        )


def _subscriptions(names: Names, group: Group) -> Iterator[str]:
    for topic, name in layout.subscriptions_of(names, group).items() if group.interests else ():
        arguments = {
            "topic_arn": _arn(topic, "sns"),
            "protocol": "sqs",
            "endpoint": _arn(name, "sqs"),
            "raw_message_delivery": True,
            "filter_policy": _json(layout.filter_policy(group.interests)),
            "depends_on": [_Code(f"aws_sqs_queue_policy.{_label(name)}")],
        }
        label = names.queue(group.name) + ("--keyed" if topic == names.keyed_topic else "")
        yield _resource("aws_sns_topic_subscription", label, arguments)


def _alarm(names: Names, dead: str) -> str:
    arguments = {
        "alarm_name": dead,
        "alarm_description": "There are dead letters. See: jobsctl dead list",
        "namespace": "AWS/SQS",
        "metric_name": "ApproximateNumberOfMessagesVisible",
        "dimensions": {"QueueName": _Code(f"aws_sqs_queue.{_label(dead)}.name")},
        "statistic": "Maximum",
        "period": 300,
        "evaluation_periods": 1,
        "comparison_operator": "GreaterThanThreshold",
        "threshold": 0,
        "treat_missing_data": "notBreaching",
        "alarm_actions": _Code(f"var.{_label(names.prefix)}alarm_actions"),
    }
    return _resource("aws_cloudwatch_metric_alarm", dead, arguments)


def _policies(names: Names, settings: Settings, queues: Sequence[WorkQueue]) -> Iterator[str]:
    def queues_named(prefix: str) -> _Code:
        return _Code(f'"${{trimsuffix({_arn(names.delayed, "sqs")}, "{names.delayed}")}}{prefix}*"')

    topics, everything = (
        [_arn(names.topic, "sns"), _arn(names.keyed_topic, "sns")],
        queues_named(names.prefix),
    )
    # AWS checks an action on a subscription against its topic, and one on a listing against no queue.
    sender = [(_TO_SEND, [everything]), (["sns:Publish"], topics), *_for_payloads(settings)]
    listing = (["sqs:ListQueues"], [queues_named("")])
    worker = [*sender, (_TO_TAKE, [everything]), listing, (_TO_INSPECT, topics)]
    private = [
        (["sqs:CreateQueue", "sqs:DeleteQueue", "sqs:TagQueue"], [queues_named(names.privates)]),
        (["sns:Subscribe", "sns:Unsubscribe"], topics),
    ]
    evicting = [q for q in queues if q.options.get("when_full") not in (None, "reject", "block")]
    if evicted := [_arn(names.queue(q.name, part), "sqs") for q in evicting for part in ("main", "urgent")]:
        sender.append((_TO_TAKE, evicted))
    roles = {
        "sender": sender + ([listing] if settings.payload_url else []),
        "worker": worker + (private if any(isinstance(queue, Broadcast) for queue in queues) else []),
        "operator": worker + private,
    }
    for role, rights in roles.items():
        statements = [{"Effect": "Allow", "Action": actions, "Resource": arns} for actions, arns in rights]
        policy = _json({"Version": "2012-10-17", "Statement": statements})
        yield _resource(
            "aws_iam_policy", names.prefix + role, {"name": names.prefix + role, "policy": policy}
        )


def _for_payloads(settings: Settings) -> list[tuple[list[str], list[Any]]]:
    if (place := urlsplit(settings.payload_url)).scheme != "s3":
        return []
    bucket = f"arn:*:s3:::{place.netloc}"
    objects = f"{bucket}{place.path.rstrip('/')}/{settings.namespace}/*"
    return [(["s3:DeleteObject", "s3:GetObject", "s3:PutObject"], [objects]), (["s3:ListBucket"], [bucket])]


def _arn(name: str, service: str) -> _Code:
    return _Code(f"{'aws_sqs_queue' if service == 'sqs' else 'aws_sns_topic'}.{_label(name)}.arn")


def _label(name: str) -> str:
    """No name of ours ends in "--fifo", and none has a dash in front."""
    return re.sub(r"^(?=\d)", "_-", name).replace(".", "--")


def _arguments(attributes: dict[str, str]) -> dict[str, Any]:
    """AWS's attributes under Terraform's names."""
    names = {name: re.sub(r"(?<=.)([A-Z])", r"_\1", name).lower() for name in attributes}
    return {
        names[name].replace("_period", "_seconds"): _Code(value)
        if value == "true" or value.isdigit()
        else value
        for name, value in attributes.items()
    }


def _resource(kind: str, name: str, arguments: dict[str, Any]) -> str:
    lines = "".join(f"  {key} = {_indented(_hcl(value))}\n" for key, value in arguments.items())
    return f'resource "{kind}" "{_label(name)}" {{\n{lines}}}\n'


def _json(value: object) -> _Code:
    return _Code(f"jsonencode({_hcl(value)})")


def _hcl(value: object) -> str:
    if isinstance(value, _Code):
        return value
    if isinstance(value, dict):
        return "{\n" + "".join(f"  {_hcl(k)} = {_indented(_hcl(v))}\n" for k, v in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_hcl, value))}]"
    return re.sub(r"([$%])\{", r"\1\1{", json.dumps(value, ensure_ascii=False))


def _indented(code: str) -> str:
    return code.replace("\n", "\n  ")

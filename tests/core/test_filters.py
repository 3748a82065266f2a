"""Policies as values. The first table restates the worked examples of the Amazon SNS Developer Guide."""

from decimal import Decimal
from enum import Enum
from fnmatch import fnmatchcase

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jobs.backends.rabbitmq.header_filters import split
from jobs.core.errors import ConfigError
from jobs.core.events.filters import Policy

SALE = {
    "customer_interests": ["soccer", "rugby", "hockey"],
    "store": "example_corp",
    "event": "order_placed",
    "price_usd": 210.75,
}
ALARM = {"source": "aws.cloudwatch"}


def key(rule, accepted, refused):
    return {"k": rule}, [{"k": value} for value in accepted], [{"k": value} for value in refused]


SNS_EXAMPLES = {
    "a policy that accepts": (
        {
            "store": ["example_corp"],
            "event": [{"anything-but": "order_cancelled"}],
            "customer_interests": ["rugby", "football", "baseball"],
            "price_usd": [{"numeric": [">=", 100]}],
        },
        [SALE],
        [],
    ),
    "a policy that rejects": (
        {
            "store": ["example_corp"],
            "event": ["order_cancelled"],
            "encrypted": [False],
            "customer_interests": ["basketball", "baseball"],
        },
        [],
        [SALE],
    ),
    "exact": key(["rugby", "tennis"], ["rugby", "tennis", ["rugby", "tennis"]], ["baseball", ["baseball"]]),
    "anything-but": key(
        [{"anything-but": ["rugby", "tennis"]}],
        ["baseball", "football", ["rugby", "baseball"]],
        ["rugby", ["rugby"]],
    ),
    "anything-but prefix": key(
        [{"anything-but": {"prefix": "order-"}}], ["data-entry", "order_number"], ["order-cancelled"]
    ),
    "anything-but suffix": key(
        [{"anything-but": {"suffix": "ball"}}], [["hockey", "rugby", "soccer"]], [["baseball", "basketball"]]
    ),
    "anything-but wildcard": key(
        [{"anything-but": {"wildcard": "*ball"}}], [["hockey", "rugby"]], [["baseball", "basketball"]]
    ),
    "equals-ignore-case": key([{"equals-ignore-case": "tennis"}], ["TENNIS", "Tennis", "teNnis"], []),
    "cidr": key([{"cidr": "10.0.0.0/24"}], ["10.0.0.0", "10.0.0.255"], ["10.1.1.0"]),
    "prefix": key([{"prefix": "bas"}], ["baseball", "basketball"], ["rugby"]),
    "suffix": key([{"suffix": "ball"}], ["baseball", "basketball"], ["rugby"]),
    "wildcard": key([{"wildcard": "*ball"}], [["baseball", "basketball"]], []),
    "numeric equality": key([{"numeric": ["=", 301.5]}], [301.5, 3.015e2], []),
    "numeric anything-but": key([{"anything-but": [100, 500]}], [101, 100.1, [100, 50]], [100]),
    "negative": key([{"numeric": ["<", 0]}], [-1, -0.5], [0, 1]),
    "range": key([{"numeric": [">", 0, "<=", 150]}], [0.1, 150], [0, 150.1]),
    "exists": (
        {"store": [{"exists": True}]},
        [{"store": "fans", "customer_interests": ["baseball", "basketball"]}],
        [{"customer_interests": ["baseball", "basketball"]}, {"store": None}, {"store": ""}],
    ),
    "does not exist": (
        {"store": [{"exists": False}]},
        [{"customer_interests": ["baseball", "basketball"]}],
        [{"store": "fans", "customer_interests": ["baseball", "basketball"]}, {}],
    ),
    "and": (
        {"customer_interests": ["rugby"], "price_usd": [{"numeric": [">", 100]}]},
        [SALE],
        [SALE | {"price_usd": 100}, SALE | {"customer_interests": "golf"}],
    ),
    "or of values": key(["rugby", "football", "baseball"], ["rugby", "football", "baseball"], ["golf"]),
    "$or": (
        {
            "source": ["aws.cloudwatch"],
            "$or": [{"metricName": ["CPUUtilization"]}, {"namespace": ["AWS/EC2"]}],
        },
        [ALARM | {"metricName": "CPUUtilization"}, ALARM | {"namespace": "AWS/EC2"}],
        [ALARM, {"namespace": "AWS/EC2"}],
    ),
    "$or within $or": (
        {
            "source": ["aws.cloudwatch"],
            "$or": [
                {"metricName": ["CPUUtilization", "ReadLatency"]},
                {
                    "metricType": ["MetricType"],
                    "$or": [{"metricId": [1234, 4321]}, {"spaceId": [1000, 2000, 3000]}],
                },
            ],
        },
        [
            ALARM | {"metricName": "ReadLatency"},
            ALARM | {"metricType": "MetricType", "metricId": 4321},
            ALARM | {"metricType": "MetricType", "spaceId": 2000},
        ],
        [ALARM | {"metricType": "MetricType"}, ALARM | {"spaceId": 2000}],
    ),
}


def verdicts(policy, documents, nested=True):
    return [Policy(policy, nested=nested).matches(document) for document in documents]


@pytest.mark.parametrize("nested", [False, True], ids=["attributes", "body"])
@pytest.mark.parametrize("example", SNS_EXAMPLES)
def test_sns_examples_give_their_documented_results(example, nested):
    policy, accepted, refused = SNS_EXAMPLES[example]
    assert verdicts(policy, accepted + refused, nested) == [True] * len(accepted) + [False] * len(refused)


def test_the_sns_example_of_or_in_a_nested_body():
    policy = {
        "$or": [{"metricName": ["CPUUtilization", "ReadLatency"]}, {"namespace": ["AWS/EC2", "AWS/ES"]}],
        "detail": {
            "scope": ["Service"],
            "$or": [{"source": ["aws.cloudwatch"]}, {"type": ["CloudWatch Alarm State Change"]}],
        },
    }
    bodies = [
        {"metricName": "ReadLatency", "detail": {"scope": "Service", **ALARM}},
        {"namespace": "AWS/ES", "detail": {"scope": "Service", "type": "CloudWatch Alarm State Change"}},
        {"namespace": "AWS/ES", "detail": {"scope": "Service"}, **ALARM},
        {"detail": {"scope": "Service", **ALARM}},
    ]
    assert verdicts(policy, bodies) == [True, True, False, False]


@pytest.mark.parametrize(
    ("policy", "accepted", "refused"),
    [
        key([5], [5, 5.0, [[4, [5]]]], ["5", True, {"k": 5}]),
        key([1, 0], [1, 0], [True, False, None, ""]),
        key([True, None], [True, None], [1, "true", "null", []]),
        key([{"numeric": [">", 0]}], [1, 10**400], ["1", True, None]),
        key([{"exists": True}], [0, False, ["", "a"]], [[], {}, {"inner": 1}]),
        key([{"prefix": "1"}], ["12"], [12]),
        key([{"cidr": "10.0.0.0/8"}], ["10.9.9.9"], ["::1", "ten", 167772161]),
        key([Decimal("1.5"), Enum("Region", {"US": "us"}).US], [1.5, "us"], ["1.5", "US"]),
        ({"k": [{"anything-but": "a"}]}, [{"k": 1}], [{"other": "b"}]),
        ({"k": [{"anything-but": "a"}, {"exists": False}]}, [{"k": "b"}, {"other": "a"}], [{"k": "a"}]),
        ({"a": {"b": [{"exists": False}]}}, [{"c": 1}, {"a": 1}], [{"a": {"b": 1}}, "text", [1], None]),
        (
            {"items": {"sku": ["A"], "count": [2]}},
            [{"items": [{"sku": "B"}, {"sku": "A", "count": 2}]}],
            [{"items": [{"sku": "A", "count": 1}, {"sku": "B", "count": 2}]}],
        ),
        ({"phone": {"prefix": ["+44"]}}, [{"phone": {"prefix": "+44"}}], [{"phone": "+44 20"}]),
        ({"$or": ["a"]}, [{"$or": "a"}], [{"a": "a"}]),
        ({}, [{}, None, {"a": 1}], []),
    ],
)
def test_types_lists_and_missing_keys(policy, accepted, refused):
    assert verdicts(policy, accepted + refused) == [True] * len(accepted) + [False] * len(refused)


@settings(derandomize=True, deadline=None)
@given(st.text("ab*", min_size=1, max_size=6), st.text("ab", max_size=6))
def test_wildcards_agree_with_fnmatch(pattern, text):
    assert verdicts({"k": [{"wildcard": pattern}]}, [{"k": text}]) == [fnmatchcase(text, pattern)]


def holding_itself():
    policy = {}
    policy["$or"] = [policy, policy]
    return policy


@pytest.mark.parametrize(
    ("policy", "complaint"),
    [
        ('{"region": ["US"]}', "a policy is a dict"),
        ([], "a policy is a dict"),
        ({"region": "US"}, r"at 'region'.*Write \['US'\]"),
        ({"amount": {"numeric": [">", 1]}}, "go in a list"),
        ({"region": []}, "at least one"),
        ({"region": [["US"]]}, "flat list"),
        ({"region": {"US"}}, "a set is not"),
        ({"a": {"b": [1]}}, "attributes do not nest"),
        ({1: ["a"]}, "every key"),
        ({"a": [{"prefx": "x"}]}, "Did you mean 'prefix'"),
        ({"a": [{"prefix": "x", "suffix": "y"}]}, "exactly one operator"),
        ({"a": [{"prefix": 1}]}, "takes text"),
        ({"a": [{"exists": "true"}]}, "True or False"),
        ({"a": [{"exists": 0}]}, "True or False"),
        ({"a": [{"numeric": [">", "1"]}]}, "takes a comparison"),
        ({"a": [{"numeric": ["!=", 1]}]}, "takes a comparison"),
        ({"a": [{"numeric": [">", 5, "<", 1]}]}, "lower bound first"),
        ({"a": [{"numeric": [">", 1, ">", 5]}]}, "lower bound first"),
        ({"a": [float("nan")]}, "finite"),
        ({"a": [{"anything-but": []}]}, "empty"),
        ({"a": [{"anything-but": {"numeric": [">", 1]}}]}, "one of prefix"),
        ({"a": [{"cidr": "10.0.0/99"}]}, "network"),
        ({"$or": [{"a": [1]}]}, "at least two"),
        ({"$or": [{"a": [1]}, {}]}, "a policy is a dict"),
        ({"$or": [{"numeric": 123}, {"prefix": "abc"}]}, "takes a comparison"),
        ({"a": list(range(10_000))}, "limit of 5,000"),
        ({str(number): [1] for number in range(101)}, "limit of 100 keys"),
        (holding_itself(), "limit of 16 levels"),
    ],
)
def test_a_bad_policy_names_its_fault(policy, complaint):
    with pytest.raises(ConfigError, match=complaint):
        Policy(policy, nested=False)


def test_equality_goes_to_the_broker_and_the_rest_to_the_worker():
    big = [{"numeric": [">", 5]}]
    mixed = [{"a": [1], "b": big}, {"c": [2]}]
    policy = Policy({"region": ["US"], "amount": big, "tier": [1, *big], "$or": mixed}, nested=False)
    assert split(policy) == (
        {"region": ["US"], "$or": [{"a": [1]}, {"c": [2]}]},
        {"amount": big, "tier": [1, *big], "$or": mixed},
    )
    assert split(Policy({"$or": [{"a": [1]}, {"b": big}]}, nested=False))[0] == {}

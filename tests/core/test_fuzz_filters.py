"""Any policy is refused when it is declared, or judges any event without raising."""

import json

from hypothesis import given
from hypothesis import strategies as st

from jobs.backends.rabbitmq import header_filters
from jobs.core.errors import ConfigError
from jobs.core.events.filters import Policy
from jobs.core.events.operators import OPERATORS
from support.fuzzing import anything, fuzz, nested, odd_values

names = st.sampled_from(["a", "b"])
values = st.sampled_from(["x", "xy", "X", "", "10.0.0.1", 0, 1, 1.0, 2.5, True, False, None])
operands = values | st.sampled_from(
    ["x*", "10.0.0.0/8", [">", 0], [">=", 0, "<", 2], ["x", 1], {"prefix": "x"}]
)
rules = st.sampled_from(
    [
        {"prefix": "x"},
        {"exists": True},
        {"exists": False},
        {"numeric": [">", 0]},
        {"anything-but": ["x", 1]},
        {"equals-ignore-case": "x"},
    ]
)
flat = st.dictionaries(names, st.lists(values | rules, min_size=1, max_size=2), min_size=1)
sound = flat | st.builds(lambda rest, *ways: {**rest, "$or": list(ways)}, flat | st.just({}), flat, flat)
wild_rules = st.dictionaries(st.sampled_from([*OPERATORS, "$or", "a"]), operands | anything, max_size=2)
wild = nested(st.lists(values | odd_values | wild_rules, max_size=2), names | st.just("$or")) | anything
attributes = st.dictionaries(names, values | st.lists(values, max_size=2), min_size=1)
documents = nested(values | st.sampled_from([10**400, 1e308, "::1%x", "\0"]), names)


@fuzz
@given(wild, st.booleans(), documents)
def test_any_policy_is_refused_or_judges_any_document(source, is_nested, document):
    try:
        policy = Policy(source, nested=is_nested)
    except ConfigError as error:
        assert len(str(error).encode()) < 3000
        return
    stored = Policy(json.loads(json.dumps(policy.source, allow_nan=False)), nested=is_nested)
    assert policy.matches(document) is stored.matches(document)


@fuzz
@given(flat, flat, attributes)
def test_or_takes_what_either_branch_takes(first, second, event):
    either = Policy(first, nested=False).matches(event) or Policy(second, nested=False).matches(event)
    assert Policy({"$or": [first, second]}, nested=False).matches(event) == either


@fuzz
@given(sound, attributes)
def test_the_brokers_part_and_the_workers_part_make_up_the_policy(source, event):
    policy = Policy(source, nested=False)
    both = all(Policy(part, nested=False).matches(event) for part in header_filters.split(policy))
    assert both == policy.matches(event)

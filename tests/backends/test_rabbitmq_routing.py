"""Our own matching of patterns and filters, against what RabbitMQ does with the bindings that we make."""

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from jobs.backends.rabbitmq import delays, header_filters, routing
from jobs.backends.rabbitmq.amqp import Binding, Exchange, Queue, Route, Topology
from jobs.core.events import topics
from jobs.core.events.filters import Policy
from jobs.core.events.interest import Interest
from jobs.events.publishing import outgoing

QUEUE = "group:probe"
LONG = "é" * 200


def dotted(*words):
    return st.lists(st.sampled_from(words), min_size=1, max_size=4).map(".".join)


NAMES = st.sampled_from(["a", "b", "x-match"])
VALUES = st.sampled_from([1, 1.0, "1", True, None, "", 2.5, LONG, LONG + "!"])
OPERATORS = st.sampled_from([{"numeric": [">", 0]}, {"exists": False}, {"prefix": "é"}])
RULES = st.lists(VALUES, min_size=1, max_size=5) | st.lists(VALUES | OPERATORS, min_size=1, max_size=3)
FLAT = st.dictionaries(NAMES, RULES, min_size=1, max_size=2)
POLICIES = st.recursive(
    FLAT,
    lambda inner: st.builds(
        lambda keys, branches: keys | {"$or": branches},
        st.just({}) | FLAT,
        st.lists(inner, min_size=2, max_size=3),
    ),
    max_leaves=5,
)
ATTRIBUTES = st.dictionaries(NAMES, VALUES | st.lists(VALUES, max_size=5), min_size=1)


@pytest.fixture(scope="module")
def reaches(module_app):
    """Subscribes, and says of each event whether the broker routed it: at once, and out of the delay queues."""
    broker = module_app.configure()
    names, client = broker.backend.names, broker.backend.client
    entrance, probe = routing.entrance(names, QUEUE), Queue("module.probe", {"x-max-length": 0})
    fixed = *routing.exchanges(names), Exchange(entrance, "fanout"), probe, Binding(entrance, probe.name)
    client.declare(Topology(fixed))

    def routed(route, event):
        client.store(route, event)
        return not event.unrouted

    def as_due(route):
        key = delays.entry(names, 3, route.delayed_key)[1]
        return Route(routing.exchanges(names)[1].name, key, route.needs, optional=True)

    def reaches(pattern, where, events):
        (bound,) = routing.patterns_of(QUEUE, [Interest.of("probe", pattern, where, None)])
        client.declare(Topology((*bound.filter_parts(names), *bound.bindings(names))))
        verdicts = []
        for topic, attributes in events:
            event = outgoing(topic, None, attributes, None, None, None).encode(0)
            event.headers, route = routing.headers_of(event), routing.route(names, topic, delayed=False)
            verdicts.append(routed(route, event))
            assert routed(as_due(route), event) == verdicts[-1]
        for binding in bound.bindings(names):
            client.delete(binding)
        return verdicts

    return reaches


@settings(max_examples=50, derandomize=True, deadline=None)
@given(dotted("a", "b", "*", "#"), st.lists(dotted("a", "b", "A"), min_size=10, max_size=10))
@example("a.#.#.b", ["a.b", "a.b.b", "a", "b"])
@example("é" * 89 + ".*", ["é" * 89 + ".a", "é" * 89])
def test_patterns_agree_with_rabbitmq(reaches, pattern, published):
    routed = reaches(pattern, None, [(topic, None) for topic in published])
    assert routed == [topics.matches(pattern, topic) for topic in published]


@settings(max_examples=40, derandomize=True, deadline=None)
@given(POLICIES, st.lists(ATTRIBUTES, min_size=10, max_size=10))
@example({"a": list(range(1200))}, [{"a": 0}, {"a": 999}, {"a": 1199}, {"a": 1200}])
@example({"a": [0], "b": [1e20]}, [{"a": -0.0, "b": 1e20}, {"a": False, "b": 1e20}, {"a": 0}, {}])
def test_filters_agree_with_rabbitmq(reaches, where, attributes):
    whole = Policy(where, nested=False)
    in_broker, in_worker = (Policy(half, nested=False) for half in header_filters.split(whole))
    routed = reaches("t", where, [("t", each) for each in attributes])
    assert routed == list(map(in_broker.matches, attributes))
    kept = [arrived and in_worker.matches(each) for arrived, each in zip(routed, attributes, strict=True)]
    assert kept == list(map(whole.matches, attributes))


@settings(derandomize=True, deadline=None)
@given(dotted("a", "b", "*", "#"), dotted("a", "b", "*", "#"), dotted("a", "b", "c"))
def test_patterns_that_share_a_topic_overlap(first, second, topic):
    both = topics.matches(first, topic) and topics.matches(second, topic)
    assert topics.overlap(first, second) == topics.overlap(second, first) >= both

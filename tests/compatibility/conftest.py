import pytest
from compatibility.release import RELEASES
from compatibility.stored import samples


@pytest.fixture(scope="module", params=RELEASES, ids=str)
def stored(request, tmp_path_factory, shared_rabbitmq, redis_url):
    """An app on servers that hold what a release left behind. stored/recording.py says what that is."""
    with samples.loaded(request.param, tmp_path_factory.mktemp("app"), shared_rabbitmq, redis_url) as app:
        yield app

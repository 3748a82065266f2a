import pytest

from support.aws_proxy import AwsProxy


@pytest.fixture
def app(sqs_app):
    return sqs_app


@pytest.fixture
def aws_proxy(app):
    """It stands between the application and the emulator. The test's own boto3 goes past it."""
    with AwsProxy(app.endpoint) as proxy:
        app.reach_through(proxy.endpoint)
        yield proxy
        for process in app.processes:
            process.kill()

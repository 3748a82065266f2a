import pytest

from support.payloads import Bucket, Folder


@pytest.fixture
def store(request, tmp_path_factory, monkeypatch, proxy):
    """A folder, or with the parameter "s3" a bucket, for this process and all that it starts."""
    if getattr(request, "param", "folder") == "s3":
        made = Bucket(request.getfixturevalue("aws"), proxy)
    else:
        made = Folder(tmp_path_factory.mktemp("pay loads"))
    for name, value in made.env.items():
        monkeypatch.setenv(name, value)
    return made

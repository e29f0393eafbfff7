import pytest

from router.http import link


@pytest.fixture(params=["epoll", "tasks"])
def either_reader(request, monkeypatch):
    """Runs a test with the shared reading task, and with the portable task per connection."""
    monkeypatch.setattr(link, "USE_EPOLL", link.USE_EPOLL and request.param == "epoll")

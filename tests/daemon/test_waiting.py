"""What `status` says of requests that wait, or that the server has yet to stop."""

from types import SimpleNamespace

from ds4ctl.api.status import RunningRequest
from ds4ctl.cli.status import _request
from ds4ctl.daemon.status import _waiting
from ds4ctl.proxy.messages import Pending


def test_a_request_waits_behind_the_client_whose_prefill_has_yet_to_stop():
    fay = Pending("a", "/", "fay/1", 0, is_held=False, is_answered=False, is_sent=False, behind=("erin/1",))
    node = SimpleNamespace(proxy=SimpleNamespace(pending=[fay]), running_requests=list)
    assert [each.reason for each in _waiting(node)] == ["queued behind erin/1"]


def test_a_cancelled_request_is_not_blamed_on_its_client():
    request = RunningRequest(0, 0, 900, 0, "cold", client_left=True, is_cancelled=True)
    assert _request(request).endswith("cancelled, but not yet stopped")

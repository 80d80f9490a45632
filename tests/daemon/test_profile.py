from tests.support import warm


def test_profile_shows_what_a_running_daemon_holds(node):
    node.run("profile", expect=3)
    # A fork would hold all that the warm process has imported.
    node.env |= warm.NEW_INTERPRETER
    node.run("up")
    found = node.json("profile", "--seconds", 1)
    assert "MainThread" in found["threads"] and len(found["threads"]) > 1
    assert found["seconds"] >= 1
    assert found["resident_bytes"] > 2**20 and found["descriptors"] > 3
    assert "click" in found["packages"] and not {"numpy", "textual", "tiktoken"} & set(found["packages"])
    assert not {"httpx2", "prometheus_client"} & set(found["packages"])
    assert "Descriptors" in node.run("profile", "--seconds", 0).stdout

"""Clients of a node that runs behind the proxy."""

import http.client
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from ds4ctl.routing.node_report import read_report
from tests.support.waiting import until


def up_with_proxy(node, **proxy_settings):
    for name, value in proxy_settings.items():
        node.set(f"proxy.{name}", value)
    return node.up()


def in_background(function, *args, **keywords):
    pool = ThreadPoolExecutor(1)
    future = pool.submit(function, *args, **keywords)
    pool.shutdown(wait=False)
    return future


def ask_and_be_held(node, seed=1):
    """Returns once the proxy holds the request. The future has the reply or the error."""
    before = node.status()["proxy"]["held"]
    future = in_background(node.ask, seed=seed)
    until(lambda: node.status()["proxy"]["held"] > before, "the request to be held")
    return future


def fetch(port, path, body=None, headers=None):
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=30)) as connection:
        connection.request("POST" if body else "GET", path, body, headers or {})
        with connection.getresponse() as response:
            return response.status, response.read().decode()


def report_to_routers(node):
    return read_report(json.dumps(node.call("warmth", once=True)).encode())


def until_draining(node):
    until(lambda: "draining" in (report_to_routers(node).unfit or ""), "the drain")


def reload_with(node, **settings):
    """The keywords are settings, with two underscores for the dot."""
    for name, value in settings.items():
        node.set(name.replace("__", "."), value)
    return node.call("reload")["pending"]

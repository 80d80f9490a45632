from tests.demo.simulated import server  # noqa: F401

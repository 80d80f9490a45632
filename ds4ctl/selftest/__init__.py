"""`doctor --self-test`: each call that differs between systems, tried where a failure shows."""

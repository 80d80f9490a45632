"""From a pin to a build that can run. This works with a daemon or without one."""

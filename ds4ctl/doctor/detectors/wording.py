"""Phrases that several remedies share."""

from ds4ctl.doctor.server_setup import ServerSetup


def newer_build(setup: ServerSetup) -> str:
    return "`ds4ctl update`" if setup.managed else "a newer ds4"


def earlier_build(setup: ServerSetup) -> str:
    return "run `ds4ctl rollback`" if setup.managed else "go back to the last good commit"

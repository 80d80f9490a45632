"""Ops daemon and terminal dashboard for ds4-server. The command line is the public interface."""

__version__ = "0.3.0"

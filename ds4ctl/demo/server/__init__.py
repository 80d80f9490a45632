"""A simulated ds4-server: the real one's flags, log, routes and cache files, with no model behind them.

It is copied into a git repository and built there, and it is the witness that ds4ctl's parsers are tested
against. So it uses the standard library only, and nothing else from ds4ctl.
"""

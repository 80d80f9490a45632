"""The control socket as its clients see it, and starting a daemon to talk to."""

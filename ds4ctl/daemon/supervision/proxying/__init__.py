"""The daemon's side of the proxy: running it, telling it when to hold, and sleeping behind it."""

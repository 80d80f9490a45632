"""Where the dashboard gets its data."""

"""config.toml: its settings, how it is read, and how it is edited."""

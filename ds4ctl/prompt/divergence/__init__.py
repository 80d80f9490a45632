"""Where two prompts part, and why."""

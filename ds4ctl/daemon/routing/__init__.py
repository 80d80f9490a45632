"""The daemon's part in routing: its own report, and the scorer that HAProxy asks."""

"""What commands and the dashboard want to know. These work whether or not a daemon runs."""

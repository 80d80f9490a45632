"""What happened to the cache: events made from the log, and the database that keeps them."""

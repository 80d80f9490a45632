"""The process that owns the public port, holds requests while the server is away, and checks keys."""

"""What ds4-server says and writes."""

"""The models that ds4 can serve: which exist, which fit this machine, and downloading one."""

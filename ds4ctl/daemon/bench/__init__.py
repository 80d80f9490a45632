"""`ds4ctl bench`: measuring what runs, and comparing it with another build or preset."""

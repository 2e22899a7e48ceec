"""File formats. Each becomes a `Reader`, whose images can be counted before any is read."""

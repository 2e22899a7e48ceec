"""File formats. Each is opened as a `Reader`, whose images can be counted before any is read."""

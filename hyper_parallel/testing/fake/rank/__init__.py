"""A rank's half of the fake backend: it posts calls and guards their buffers."""

"""The fake backend: `rank` posts calls from each process, and `hub` matches them."""

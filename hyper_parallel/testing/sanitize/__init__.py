"""Watch tensor operations on one rank: simulated streams, pinned memory, peak memory."""

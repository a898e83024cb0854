"""Rank processes: how they start, what they do, and how a controller watches them."""

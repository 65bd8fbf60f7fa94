"""Turns ROOT's baskets and pages into columns, on the host's cores or on a GPU."""

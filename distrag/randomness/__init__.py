"""`distrag.random`: numbers that depend only on a seed and on where an item is in its source."""

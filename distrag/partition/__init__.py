"""Files as partitions: finding them, cutting them, reading their columns, and keeping those in memory."""

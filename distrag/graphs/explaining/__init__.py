"""What `explain` tells of a rewritten graph."""

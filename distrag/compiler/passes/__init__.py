"""The passes, each of which rewrites or analyses statements."""

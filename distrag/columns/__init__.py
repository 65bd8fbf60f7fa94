"""The words that all other packages share: columns, buffers, schemas and ranges of rows."""

"""The file formats. Each gives a `Table`."""

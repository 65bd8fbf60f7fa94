"""Traces the libraries that analyses use beside Awkward."""

"""RNTuples, as version 1 of their binary format specification defines them."""

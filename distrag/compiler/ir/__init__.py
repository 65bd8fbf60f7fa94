"""The expressions, loops and values that programs are made of."""

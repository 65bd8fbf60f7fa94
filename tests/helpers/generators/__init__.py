"""Random layouts and programs, and how their results are held against eager Awkward."""

"""A job: a function of the user's that is called on each chunk of some files, with its results merged."""

"""The passes that work on the conditions under which a row's statements run."""

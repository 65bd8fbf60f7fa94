"""`distrag demo`: eight queries of particle physics, from files to a picture."""

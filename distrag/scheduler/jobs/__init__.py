"""`run` and `Runner`: divide a job into tasks, and have them run on a cluster, in a pool or in this process."""

"""One module for each command, and the specification and directory of a run."""

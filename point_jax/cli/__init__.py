"""The command-line infrastructure: shared flags, parsing, logging and error reporting."""

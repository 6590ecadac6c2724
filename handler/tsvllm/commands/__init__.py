"""The command line: each module parses its arguments, calls the rest, and prints."""

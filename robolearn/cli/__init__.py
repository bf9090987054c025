"""The command line. It parses and prints, and `commands.py` says where each command is."""

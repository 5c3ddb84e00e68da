"""Typed settings. Each is a key in a file and a flag, and its docstring is the flag's help."""

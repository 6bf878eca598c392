"""The operating system and the interpreter: mappings, limits, forks, warnings."""

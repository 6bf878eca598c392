"""The `pinlane` command: one module per sub-command."""

"""Taking one copy of the dataset back to a saved position, for a resume or a restart."""

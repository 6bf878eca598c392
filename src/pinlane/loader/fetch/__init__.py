"""Reading samples from the dataset."""

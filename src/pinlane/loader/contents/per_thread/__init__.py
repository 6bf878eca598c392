"""A copy of the dataset for each concurrent fetch. `copies.py` is the way in."""

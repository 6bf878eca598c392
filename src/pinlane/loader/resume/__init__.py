"""The loader's position in an epoch, and how it is saved and found again."""

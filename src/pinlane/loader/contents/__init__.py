"""Looking inside a dataset, for the generators, files and transforms that it holds."""

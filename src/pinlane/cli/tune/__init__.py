"""`pinlane tune`: time the kernels for the GEMMs that a run recorded."""

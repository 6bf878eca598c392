"""Workers that fill each batch together, which `seed=` and `concurrency=` allow."""

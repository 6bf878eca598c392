"""Decoded images and `cached` results, kept once for all the processes of a job on one host."""

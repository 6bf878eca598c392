"""Where batches are made: in the trainer, on its threads, or in workers."""

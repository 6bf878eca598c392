"""`make bench-gpu`: training steps and driver calls on a real GPU, as one Markdown table."""

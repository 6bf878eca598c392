"""What an accelerator is, which one is current, and what is known of its devices."""

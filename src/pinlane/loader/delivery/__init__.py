"""From a worker's slot to the user: lending the slot, or copying out of it."""

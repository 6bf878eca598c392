"""`pinlane doctor`: what this machine can pin, and what to change."""

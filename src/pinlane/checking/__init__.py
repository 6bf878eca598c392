"""`pinlane.check`: tries a loader, in child processes, for mistakes that training would hide."""

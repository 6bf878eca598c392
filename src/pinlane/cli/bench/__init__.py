"""`pinlane bench`: race torch's DataLoader against pinlane's on the user's own data."""

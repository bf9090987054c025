"""`robolearn bench`: measurements of the user's own hardware."""

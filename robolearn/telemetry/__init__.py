"""What the services report, and the views of it."""

"""Starting the services together and keeping them running."""

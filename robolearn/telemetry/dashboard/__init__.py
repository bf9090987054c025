"""A run in the browser. It reads files and asks the services, and they never wait for it."""

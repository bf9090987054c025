"""The web dashboard. It reads a run's files and queries its services, which never wait for it."""

"""What the commands use to talk to a server."""

"""What stands around the routes: the server, keys and limits, and errors."""

"""What every HTTP route needs, on a server and on a router."""

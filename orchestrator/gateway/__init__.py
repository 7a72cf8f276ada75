"""One address for every client. It routes, holds and passes bytes, by what the head's state says should serve."""

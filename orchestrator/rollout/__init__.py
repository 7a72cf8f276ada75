"""From a spec to a verified deployment, and back again when it fails."""

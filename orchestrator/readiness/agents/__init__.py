"""The probes that do what coding agents do, on each route."""

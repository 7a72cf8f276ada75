"""What `init` finds on the hosts, and the inventory that it makes of that."""

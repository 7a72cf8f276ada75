"""What the head stores: the state, the lock and each rollout's record."""

"""What rollouts leave behind, and its renderings."""

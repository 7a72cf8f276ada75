"""What each engine needs on its command line and in its environment. No I/O."""

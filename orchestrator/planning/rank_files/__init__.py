"""Files that are copied into the folder of a rank and run there."""

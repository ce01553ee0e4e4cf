"""What to compute: a call's arguments, checked, become steps that any back end can run."""

"""From the arguments of a call to a program that any back end can run."""

"""The warm path: finds a call's program by a cheap key, and runs it where the arrays are."""

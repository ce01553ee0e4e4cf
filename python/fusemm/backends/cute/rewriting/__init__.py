"""Turns a program's steps into others that compute the same, and suit a GPU better."""

"""Long checks on a GPU: `python -m stress`."""

"""The formula vocabulary. Nothing here knows a back end."""

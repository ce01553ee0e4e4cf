"""Number formats and the layouts of their scale factors."""

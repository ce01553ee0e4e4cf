"""Commands for those who work on fusemm itself."""

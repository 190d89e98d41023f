"""Launch settings and config snippets for each coding harness."""

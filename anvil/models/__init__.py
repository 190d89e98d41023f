"""Model files on disk: model cards, the catalog and downloads."""

"""Other tools' files, each mapped onto the one record."""

"""The optional database. Its modules need the extra, so the rest imports them only once they are used."""

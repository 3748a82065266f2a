"""Running one job and completing its delivery, for workers and the test kit alike."""

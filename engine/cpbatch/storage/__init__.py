"""Result containers, their on-disk format, and atomic file output."""

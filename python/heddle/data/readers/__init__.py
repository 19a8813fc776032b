"""One reader for each format. Each yields a file piece by piece, and imports its library only when it is called."""

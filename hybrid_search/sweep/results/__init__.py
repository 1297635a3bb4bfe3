"""A sweep's trials as stored on disk, their ranking, and the files that report them."""

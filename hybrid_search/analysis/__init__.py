"""Tools that read run directories: status, playback, export, statistics and reports."""

"""Conversions of stored data from formats 1 and 2 to format 3.

Files are converted as they are read and are never rewritten for it. No code outside this package
knows what an earlier format looked like.

- `renames` is the table of renamed and removed settings and objectives.
- `settings` applies that table to a run's settings.
- `run_v1` converts a run's files from format 1 to 2, and `run_v2` from 2 to 3.
- The `sweep_*` modules convert a sweep's manifest and trials.
"""

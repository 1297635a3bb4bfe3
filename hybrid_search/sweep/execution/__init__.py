"""The dispatcher and the executors that run a sweep's jobs, locally or through a launcher."""

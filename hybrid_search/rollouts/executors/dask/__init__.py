"""Episodes and rollouts on a Dask cluster. Only `connection` imports Dask, and only on use.

In the training process, `executor` and `sampler` split the work into `tasks`, and `connection`
submits them. On each Dask worker, `worker_processes` passes them to a subprocess that holds a
`RemoteRunner`.
"""

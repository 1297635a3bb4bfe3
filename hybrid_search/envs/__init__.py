"""Environment construction, probing, batching and space adapters.

The entry point is `descriptor.open_env`, which turns env settings into an `EnvDescriptor`:

- `factory` builds wrapped envs, and `instance` steps one of them on flat actions.
- `probe`, `trace` and `interference` detect how an env must be run, and `fingerprint` whether it
  has changed.
- `batch`, `envpool_batch` and `vector_batch` step many envs into the rows of a `PolicyInput`.
- `observations`, `actions`, `masks` and `spaces` convert between Gymnasium values and flat arrays.
- `info` and `vector_info` turn `info` dicts into metrics, and `step_counter` counts `step` calls.
"""

"""The files of run directories: checkpoints, policies, metrics, locks and format migrations."""

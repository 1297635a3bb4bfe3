# Any Gymnasium env: env=gym env.id=LunarLander-v3, or env.id=my_module:MyEnv-v0.
# Pass constructor arguments as env.kwargs.gravity=-5.0.
id: ???
backend: auto
reuse_instances: true
use_masks: true
find_hidden_masks: true
convert_lists: true

defaults:
  - /optimizer@_here_: rmsprop

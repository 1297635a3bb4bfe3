defaults:
  - /optimizer@_here_: sgd

defaults:
  - /optimizer@_here_: adam

# Measures a server that is already running. Give its address as url=http://HOST:PORT. Ray is not started.
url: required

grid:
  fixed: {isl: 1024, osl: 256, concurrency: [1, 8, 32]}

# Measures a server that is already running. Give its address as url=http://HOST:PORT. Ray is not started.
url: required
api_key: ${oc.env:OPENAI_API_KEY,null}

grid:
  fixed: {isl: 1024, osl: 256, concurrency: [1, 8, 32]}

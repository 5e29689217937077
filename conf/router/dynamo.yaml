# NVIDIA Dynamo's frontend. It is started for every row, with an etcd of its own.
name: dynamo
recipe:
  release:
    packages: [ai-dynamo==1.6.1, ai-dynamo-runtime==1.6.1]

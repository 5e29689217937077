# A cached environment that uv builds from the recipe's requirements.
kind: venv

"""InferenceX's formats: importing its configs, and reading and writing its results."""

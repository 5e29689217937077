# Asks about nine generated pictures, one at a time and then all at once.
kind: image
concurrency: 9

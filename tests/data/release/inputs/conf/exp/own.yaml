model: own_8b
hardware: l40s

grid:
  small: {isl: 64, osl: 32, concurrency: [1, 2]}

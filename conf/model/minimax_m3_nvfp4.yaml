defaults: [minimax_m3]

checkpoint: nvidia/MiniMax-M3-NVFP4
precision: nvfp4
weights_gb: 222  # an estimate: half of mxfp8
inferencex_recipes: {agentic_mtp: minimax_m3_agentic}

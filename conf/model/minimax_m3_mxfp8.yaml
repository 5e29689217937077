defaults: [minimax_m3]

checkpoint: MiniMaxAI/MiniMax-M3-MXFP8
precision: mxfp8
weights_gb: 444

# For each value of an entry's spec-decoding, the experiment whose recipe import-inferencex copies.
inferencex_recipes: {none: minimax_m3, mtp: minimax_m3_mtp}

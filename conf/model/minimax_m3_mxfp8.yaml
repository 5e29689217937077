defaults: [minimax_m3]

checkpoint: MiniMaxAI/MiniMax-M3-MXFP8
precision: mxfp8
weights_gb: 444

# For import-inferencex: an entry's spec-decoding -> the experiment that holds its recipe.
inferencex_recipes: {none: minimax_m3, mtp: minimax_m3_mtp}

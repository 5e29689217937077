# Combinations that are known not to work. Planning refuses a server if `when` holds for it, `unless` does not,
# and it has every flag in `args`. Add rules.NAME=null to the command line to turn a rule off.
rules:
  marlin_on_vllm:
    when: {precision: [bf16, fp16], engine: vllm}
    args: {moe-backend: marlin}
    reason: Marlin's MoE kernels cannot run unquantised (bf16) weights.
  marlin_on_sglang:
    when: {precision: [bf16, fp16], engine: sglang}
    args: {moe-runner-backend: marlin}
    reason: Marlin's MoE kernels cannot run unquantised (bf16) weights.
  tc_piecewise:
    args: {cuda-graph-backend-prefill: tc_piecewise}
    reason: The tc_piecewise prefill graph dies at boot on MiniMax-M3, and SGLang has removed it.
  nvfp4_off_blackwell:
    when: {precision: nvfp4}
    unless: {generation: blackwell}
    reason: nvfp4 weights need a Blackwell GPU.
